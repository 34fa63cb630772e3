// sandbox COMMAND...: refuses the command process_vm_*, as containers do.
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstddef>
#include <cstdio>

int main(int argc, char** argv) {
  std::array<sock_filter, 5> program{{{BPF_LD | BPF_W | BPF_ABS, 0, 0, offsetof(seccomp_data, nr)},
                                      {BPF_JMP | BPF_JEQ, 2, 0, SYS_process_vm_readv},
                                      {BPF_JMP | BPF_JEQ, 1, 0, SYS_process_vm_writev},
                                      {BPF_RET, 0, 0, SECCOMP_RET_ALLOW},
                                      {BPF_RET, 0, 0, SECCOMP_RET_ERRNO | EPERM}}};
  const sock_fprog filter{program.size(), program.data()};
  if (argc > 1 && prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0 &&
      prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter) == 0) {
    execvp(argv[1], argv + 1);
  }
  std::perror("sandbox");
  return 1;
}
