// The wrappers of libc's calls by which a process ends without running destructors. An adapter
// would have acknowledged every message that the program has polled, so these send the wire's
// delayed ACKs first.
#include "shim/leaving.hpp"

#include <alloca.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <cstdarg>
#include <cstdlib>

#include "shim/next.hpp"

namespace hv::shim {
namespace {

using Strings = char* const*;

constinit Next<void(int)> next_exit("_exit");
constinit Next<void()> next_abort("abort");
constinit Next<void(const char*, const char*, unsigned, const char*)> next_assert("__assert_fail");
constinit Next<void(int, const char*, unsigned, const char*)> next_assert_perror(
    "__assert_perror_fail");
constinit Next<int(int, int)> next_daemon("daemon");
constinit Next<int(const char*, Strings)> next_execv("execv");
constinit Next<int(const char*, Strings)> next_execvp("execvp");
constinit Next<int(const char*, Strings, Strings)> next_execve("execve");
constinit Next<int(const char*, Strings, Strings)> next_execvpe("execvpe");
constinit Next<int(int, Strings, Strings)> next_fexecve("fexecve");

// Looks the functions up at load time. Later, dlsym could run in a signal handler, or in a child
// whose parent held the loader's lock.
[[gnu::constructor]] void prepare_for_leaving() {
  next_exit.get(), next_abort.get(), next_assert.get(), next_execv.get(), next_execvp.get();
  next_execve.get(), next_execvpe.get(), next_fexecve.get(), next_assert_perror.get(),
      next_daemon.get();
  at_quick_exit(before_leaving);
}

template <class Function, class... Arguments>
auto leave(Next<Function>& next, Arguments... arguments) {
  before_leaving();
  return next.get()(arguments...);
}

// For the execl family: calls `exec(argv)`, with `rest` behind the null pointer that ends the list.
template <class Exec>
int with_list(const char* first, va_list& rest, Exec exec) {
  va_list counted;
  va_copy(counted, rest);
  size_t count = 0;
  for (const char* word = first; word; word = va_arg(counted, const char*)) ++count;
  va_end(counted);
  // The child of a vfork must not allocate.
  auto* argv = static_cast<const char**>(alloca((count + 1) * sizeof first));
  argv[0] = first;
  for (size_t i = 1; i <= count; ++i) argv[i] = va_arg(rest, const char*);
  return exec(const_cast<Strings>(argv));
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

void _exit(int status) { leave(next_exit, status), __builtin_unreachable(); }
void _Exit(int status) noexcept { _exit(status); }
void abort() noexcept { leave(next_abort), __builtin_unreachable(); }

// The next three functions call abort or _exit inside libc, which bypasses the wrappers above.
[[noreturn]] void __assert_fail(const char* assertion, const char* file, unsigned line,
                                const char* function) noexcept {
  leave(next_assert, assertion, file, line, function), __builtin_unreachable();
}

[[noreturn]] void __assert_perror_fail(int error, const char* file, unsigned line,
                                       const char* function) noexcept {
  leave(next_assert_perror, error, file, line, function), __builtin_unreachable();
}

int daemon(int keeps_folder, int keeps_streams) noexcept {
  return leave(next_daemon, keeps_folder, keeps_streams);
}

int execv(const char* path, Strings argv) noexcept { return leave(next_execv, path, argv); }
int execvp(const char* file, Strings argv) noexcept { return leave(next_execvp, file, argv); }

int execve(const char* path, Strings argv, Strings envp) noexcept {
  return leave(next_execve, path, argv, envp);
}

int execvpe(const char* file, Strings argv, Strings envp) noexcept {
  return leave(next_execvpe, file, argv, envp);
}

int fexecve(int fd, Strings argv, Strings envp) noexcept {
  return leave(next_fexecve, fd, argv, envp);
}

// This makes the system call itself, since glibc has had execveat only since 2.34.
int execveat(int folder, const char* path, Strings argv, Strings envp, int flags) noexcept {
  before_leaving();
  return static_cast<int>(syscall(SYS_execveat, folder, path, argv, envp, flags));
}

int execl(const char* path, const char* first, ...) noexcept {
  va_list rest;
  va_start(rest, first);
  const int result = with_list(first, rest, [&](Strings argv) { return execv(path, argv); });
  va_end(rest);
  return result;
}

int execlp(const char* file, const char* first, ...) noexcept {
  va_list rest;
  va_start(rest, first);
  const int result = with_list(first, rest, [&](Strings argv) { return execvp(file, argv); });
  va_end(rest);
  return result;
}

int execle(const char* path, const char* first, ...) noexcept {
  va_list rest;
  va_start(rest, first);
  const int result = with_list(
      first, rest, [&](Strings argv) { return execve(path, argv, va_arg(rest, Strings)); });
  va_end(rest);
  return result;
}

}  // extern "C"
#pragma GCC visibility pop

}  // namespace hv::shim
