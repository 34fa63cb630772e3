# shellcheck shell=bash
# hostverbs doctor. strace stands in for a sandbox, by making chosen system calls fail.
# shellcheck source=tests/cli/harness.sh
source "$(dirname "$0")/harness.sh"

export HOSTVERBS_ADDRESS=127.0.0.1

# doctor_with INJECTION: CALLS:error=NAME or CALLS:signal=NAME, as strace has them.
doctor_with() { strace -f -o /dev/null -e "inject=$1" hostverbs doctor; }

# doctor_under OPTION VALUE: with that ulimit.
doctor_under() (ulimit "$1" "$2" && hostverbs doctor)

test_working_machine() {
  exits 0 hostverbs doctor --address 127.0.0.2
  for subject in memfd "abstract sockets" process_vm_readv device; do
    output_has "^ok +$subject "
  done
  output_has "^ok +GID 0 +127\.0\.0\.2 "
  output_has "^The device works here"
}

test_no_memfd() {
  exits 1 doctor_with memfd_create:error=ENOSYS
  output_has "^FAILED +memfd +memfd_create: Function not implemented"
  output_has "^The device cannot work here"
}

test_no_abstract_sockets() {
  exits 1 doctor_with listen:error=EACCES
  output_has "^FAILED +abstract sockets +listen: Permission denied"
}

test_no_proc() {
  skip_if_sanitized
  unshare -rm true 2>/dev/null || skip "user namespaces are not allowed"
  exits 0 hostverbs doctor
  output_has "^ok +peers' files "
  exits 0 unshare -rm sh -c 'mount -t tmpfs none /proc && hostverbs doctor'
  output_has "^limited +peers' files +/proc/PID/fd: No such file"
  output_has "^ok +device "
}

test_pid_namespace_with_the_old_proc() {
  skip_if_sanitized
  unshare -rpf true 2>/dev/null || skip "user namespaces are not allowed"
  exits 0 unshare -rpf hostverbs doctor
  for subject in "peers' files" process_vm_readv device; do
    output_has "^ok +$subject "
  done
}

test_device_that_opens_but_cannot_register() {
  # The query for a mapping then finds none.
  exits 1 doctor_with ioctl:error=ENOENT
  output_has "^FAILED +device +ibv_reg_mr: "
  output_has "^limited +process_vm_readv +not tried"
}

test_way_that_only_the_device_finds_closed() {
  exits 0 doctor_with fstatfs:error=EPERM
  output_has "^limited +peers' files +an atomic: it waits"
  output_has "^ok +process_vm_readv "
}

test_no_process_vm_writev() {
  exits 0 doctor_with process_vm_writev:error=EPERM
  output_has "^limited +process_vm_readv +process_vm_writev: Operation not permitted"
  output_has "need a thread of its owner"
  output_has "SYS_PTRACE"
}

test_udp_port_taken() {
  exits 0 hostverbs doctor --address 127.0.0.3
  output_has "^ok +UDP port 4791 "
  # strace cannot pick the UDP socket's bind from the others.
  doctor_with bind:error=EADDRINUSE >stdout || true
  output_has "^limited +UDP port 4791 +bind: Address already in use"
}

test_sandbox_that_kills() {
  exits 0 doctor_with process_vm_writev:signal=KILL
  output_has "^limited +process_vm_readv +killed by SIGKILL"
}

test_file_size_limit() {
  exits 1 doctor_under -f 1024
  output_has "^FAILED +file size limit +1 MiB"
  output_has "ulimit -f unlimited"
}

test_small_address_space_limit() {
  skip_if_sanitized
  exits 1 doctor_under -v $((1 << 20))
  output_has "^FAILED +address space limit +1024 MiB"
  output_has "ulimit -v unlimited"
}

test_large_address_space_limit() {
  skip_if_sanitized
  exits 0 doctor_under -v $((1 << 30))
  output_has "^limited +address space limit +1048576 MiB"
}

test_damaged_library() {
  copy_tree tree
  echo damaged >tree/lib/hostverbs/libibverbs.so.1
  exits 1 tree/bin/hostverbs doctor
  output_has "^FAILED +device .*libibverbs\.so\.1"
}

"test_$1"
