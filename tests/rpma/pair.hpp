// Two processes with a connection between them. Each has a region, and knows the other's.
#pragma once

#include <gtest/gtest.h>
#include <poll.h>

#include <hostverbs/rpma.hpp>

#include "support/process.hpp"
#include "support/wait.hpp"

namespace hv::test {

using namespace hostverbs::rpma;

// Loopback, unless RPMA_TEST_ADDRESS names this host's address on another device.
const char* address();

// Whether files in the working directory outlive a loss of power.
bool has_storage();

// A name in the working directory, whose file goes with this object.
struct ScratchFile {
  ScratchFile();
  ScratchFile(const ScratchFile&) = delete;
  ScratchFile& operator=(const ScratchFile&) = delete;
  ~ScratchFile();

  std::array<char, 32> name{"rpma-test.XXXXXX"};
};

enum class Backing { kPrivate, kFile, kFileCopy, kSharedMemory };

constexpr size_t kSize = 16 << 10;
constexpr Usage kAnyUsage = static_cast<Usage>(0xff);

struct Plan {
  ConnectionConfig config;
  Usage usage = kAnyUsage;
  Backing backing = Backing::kPrivate;
};

struct End {
  explicit End(const Plan& plan);

  // The next completion, which must come.
  static Completion next(CompletionQueue cq);
  [[nodiscard]] Completion next() const { return next(connection.cq()); }

  [[nodiscard]] uint64_t& word(size_t index) const { return memory.get()[index]; }
  [[nodiscard]] LocalSpan words(size_t index, size_t count = 1) const {
    return region.span(8 * index, 8 * count);
  }
  [[nodiscard]] RemoteSpan remote_words(size_t index, size_t count = 1) const {
    return remote.span(8 * index, 8 * count);
  }

  std::unique_ptr<ScratchFile> file;
  std::shared_ptr<uint64_t> memory;
  Peer peer;
  LocalRegion region;
  Listener listener;
  SharedReceiveQueue srq;
  Connection connection;
  RemoteRegion remote;
};

class Pair : public testing::Test {
 protected:
  // Makes both ends, of which the other one listens.
  void prepare(const Plan& mine = {}, const Plan& theirs = {});
  // Connects, in place of any connection before. The other end uses its SRQ if it has one.
  void dial(const ConnectionConfig& mine = {}, const ConnectionConfig& theirs = {});
  void connect(const Plan& mine = {}, const Plan& theirs = {}) {
    prepare(mine, theirs);
    dial(mine.config, theirs.config);
  }

  // Runs a function on the other end, in its process.
  template <class Function>
  auto there(Function function) {
    return other.call([function] { return function(*other_end); });
  }
  template <class Function>
  void start_there(Function function) {
    other.start([function] { return function(*other_end); });
  }
  uint64_t word_there(size_t index) {
    return there([index](End& end) { return end.word(index); });
  }

  // Posts, as soon as there is room.
  template <class Post>
  void post(Post function) {
    while (!function()) {
      if (!here->connection.wait_for_room(kDeadline))
        throw std::runtime_error("the queue is jammed");
    }
  }

  Process other;  // Forked before this process opens the device.
  std::unique_ptr<End> here;
  std::string port;

 private:
  static inline End* other_end = nullptr;
};

inline bool readable(int fd, Timeout timeout) {
  pollfd entry{.fd = fd, .events = POLLIN};
  return poll(&entry, 1, static_cast<int>(timeout.count())) == 1;
}

// What `function` throws.
template <class Function>
Error error_of(Function function) {
  try {
    static_cast<void>(function());
  } catch (const Error& error) {
    return error;
  }
  throw std::logic_error("there was no error");
}

#define EXPECT_ERROR(errc, ...) EXPECT_TRUE(error_of([&] { return __VA_ARGS__; }).kind() == (errc))

// The value of something that must have one.
template <class T>
T need(std::optional<T> optional) {
  if (!optional) throw std::runtime_error("nothing came in time");
  return std::move(*optional);
}

}  // namespace hv::test
