#include "support/process.hpp"

#include <gtest/gtest-spi.h>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <cstdio>
#include <cstring>
#include <vector>

#include "support/failure.hpp"
#include "support/wait.hpp"

namespace hv::test {
namespace {

// In a child, what its calls have kept.
std::vector<std::shared_ptr<void>>* kept = nullptr;

size_t release_kept(void* /*captures*/, void* /*result*/) {
  while (!kept->empty()) kept->pop_back();
  return 0;
}

std::string describe(const testing::TestPartResultArray& results) {
  std::string text;
  for (int i = 0; i < results.size(); ++i) {
    const testing::TestPartResult& part = results.GetTestPartResult(i);
    if (!part.failed()) continue;
    if (part.file_name() != nullptr) text += part.file_name();
    text += ":" + std::to_string(part.line_number()) + ": " + part.message() + "\n";
  }
  return text;
}

}  // namespace

struct Process::Call {
  Job job;
  alignas(std::max_align_t) std::array<char, kMaxBytes> captures;
};

struct Process::Reply {
  alignas(std::max_align_t) std::array<char, kMaxBytes> result;
  size_t size;
  bool threw;
  std::array<char, 4096> failures;
};

void keep_alive(std::shared_ptr<void> object) {
  if (kept == nullptr) throw std::logic_error("only a child process can keep objects");
  kept->push_back(std::move(object));
}

Process::Process() {
  std::array<int, 2> ends{};
  require_zero(socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends.data()), "socketpair");
  const pid_t parent = getpid();
  fflush(nullptr);
  pid_ = fork();
  require(pid_ >= 0, "fork");
  const bool child = pid_ == 0;
  socket_ = ends[child ? 1 : 0];
  close(ends[child ? 0 : 1]);
  if (!child) return;
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  // The first process of a pid namespace cannot see its parent.
  if (getppid() != parent && getpid() != 1) _exit(1);
  serve();
}

Process::~Process() {
  try {
    if (!busy_) finish();
  } catch (const std::exception& error) {
    add_failure(error.what());
  }
  kill();
  close(socket_);
}

void Process::serve() const {
  std::vector<std::shared_ptr<void>> objects;
  kept = &objects;
  Call call{};
  while (TEMP_FAILURE_RETRY(recv(socket_, &call, sizeof call, 0)) == sizeof call) {
    Reply reply{};
    testing::TestPartResultArray results;
    std::string exception;
    try {
      const testing::ScopedFakeTestPartResultReporter collect(
          testing::ScopedFakeTestPartResultReporter::INTERCEPT_ALL_THREADS, &results);
      reply.size = call.job(call.captures.data(), reply.result.data());
    } catch (const std::exception& error) {
      reply.threw = true;
      exception = error.what();
    }
    (describe(results) + exception).copy(reply.failures.data(), reply.failures.size() - 1);
    send(socket_, &reply, sizeof reply, MSG_NOSIGNAL);
    if (call.job == release_kept) _exit(0);
  }
  _exit(1);
}

void Process::send_job(Job job, const void* captures, size_t size) {
  if (busy_) throw std::logic_error("the child's last result was not collected");
  Call call{.job = job};
  if (size != 0) memcpy(call.captures.data(), captures, size);
  require(send(socket_, &call, sizeof call, MSG_NOSIGNAL) == sizeof call, "calling the child");
  busy_ = true;
}

void Process::await_result(void* result, size_t size) {
  // Longer than the child's own deadlines, whose messages say more.
  constexpr int kLimit = std::chrono::milliseconds(2 * kDeadline).count();
  pollfd entry{.fd = socket_, .events = POLLIN};
  if (TEMP_FAILURE_RETRY(poll(&entry, 1, kLimit)) != 1) {
    throw std::runtime_error("the child does not answer");
  }
  Reply reply{};
  if (recv(socket_, &reply, sizeof reply, 0) != sizeof reply) {
    throw std::runtime_error("the child died with wait status " + std::to_string(reap()));
  }
  busy_ = false;
  const std::string failures = reply.failures.data();
  if (reply.threw) throw std::runtime_error("in the child: " + failures);
  if (!failures.empty()) add_failure("in the child: " + failures);
  if (reply.size != size) throw std::logic_error("the child's result has another type");
  if (size != 0) memcpy(result, reply.result.data(), size);
}

int Process::reap() {
  int status = 0;
  TEMP_FAILURE_RETRY(waitpid(std::exchange(pid_, 0), &status, 0));
  return status;
}

void Process::stop() {
  require(pid_ != 0 && ::kill(pid_, SIGSTOP) == 0, "stopping the child");
  await_stop();
}

void Process::await_stop() {
  int status = 0;
  TEMP_FAILURE_RETRY(waitpid(pid_, &status, WUNTRACED));
  if (WIFSTOPPED(status)) return;
  pid_ = 0;
  throw std::runtime_error("the child died with wait status " + std::to_string(status));
}

void Process::resume() {
  if (pid_ != 0) ::kill(pid_, SIGCONT);
}

void Process::kill() {
  if (pid_ == 0) return;
  ::kill(pid_, SIGKILL);
  await_kill();
}

void Process::await_kill() {
  const int status = reap();
  if (!WIFSIGNALED(status) || WTERMSIG(status) != SIGKILL) {
    add_failure("the child died with wait status " + std::to_string(status));
  }
}

void Process::finish() {
  if (pid_ == 0) return;
  resume();
  send_job(release_kept, nullptr, 0);
  await_result(nullptr, 0);
  const int status = reap();
  if (status != 0) add_failure("the child ended with wait status " + std::to_string(status));
}

}  // namespace hv::test
