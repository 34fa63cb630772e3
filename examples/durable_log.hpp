// A log that one machine appends to, and another keeps in a file.
//
// The file begins with the tail, which counts the bytes of whole records behind it. A record is a
// u32 length and its text. The writer moves the tail only when the record is durable, so whatever
// dies, and whenever, the file needs no repair: bytes past the tail are simply written over.
#pragma once

#include <fcntl.h>
#include <poll.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdio>
#include <cstring>
#include <hostverbs/rpma.hpp>
#include <string_view>
#include <vector>

namespace durable_log {

using namespace hostverbs::rpma;

constexpr size_t kFileSize = 16 << 20;
constexpr size_t kTailSize = sizeof(uint64_t);
constexpr size_t kMaxText = 16 << 10;

class File {
 public:
  // A new file is all zeros, which is an empty log.
  explicit File(const std::string& path) {
    const Fd file(open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666), path);
    const off_t size = lseek(file.fd, 0, SEEK_END);
    if (size != 0 && size != kFileSize) throw std::runtime_error(path + " is not a log");
    // Its size and its name must be durable too.
    const Fd folder(open((path.substr(0, path.rfind('/') + 1) + ".").c_str(), O_RDONLY), path);
    if (ftruncate(file.fd, kFileSize) != 0 || fsync(file.fd) != 0 || fsync(folder.fd) != 0) {
      fail(path);
    }
    data_ = mmap(nullptr, kFileSize, PROT_READ | PROT_WRITE, MAP_SHARED, file.fd, 0);
    if (data_ == MAP_FAILED) fail(path);
  }
  File(const File&) = delete;
  File& operator=(const File&) = delete;
  ~File() { munmap(data_, kFileSize); }

  [[nodiscard]] std::span<std::byte> bytes() const {
    return {static_cast<std::byte*>(data_), kFileSize};
  }

  [[nodiscard]] std::vector<std::string_view> records() const {
    std::string_view rest(static_cast<const char*>(data_), kFileSize);
    rest = take(rest, number<uint64_t>(rest));
    std::vector<std::string_view> texts;
    while (!rest.empty()) texts.push_back(take(rest, number<uint32_t>(rest)));
    return texts;
  }

 private:
  struct Fd {
    Fd(int opened, const std::string& path) : fd(opened) {
      if (fd < 0) fail(path);
    }
    ~Fd() { close(fd); }
    int fd;
  };

  [[noreturn]] static void fail(const std::string& path) {
    throw std::system_error(errno, std::generic_category(), path);
  }

  static std::string_view take(std::string_view& rest, size_t size) {
    if (size > rest.size()) throw std::runtime_error("the log is damaged");
    rest.remove_prefix(size);
    return {rest.data() - size, size};
  }

  template <class Number>
  static Number number(std::string_view& rest) {
    Number value = 0;
    std::memcpy(&value, take(rest, sizeof value).data(), sizeof value);
    return value;
  }

  void* data_;
};

class Server {
 public:
  Server(const File& file, const std::string& address, const std::string& port)
      : peer_(address, Side::kLocal),
        region_(peer_, file.bytes(),
                Usage::kReadSource | Usage::kWriteDestination | Usage::kFlushPersistent |
                    Usage::kFlushVisible),
        listener_(peer_, address, port) {}

  [[nodiscard]] uint16_t port() const { return listener_.port(); }

  // The latest writer displaces the one before, which may have died unnoticed.
  [[noreturn]] void run() {
    Connection writer;
    for (;;) {
      std::array<pollfd, 3> fds{{{listener_.fd(), POLLIN},
                                 {writer ? writer.event_fd() : -1, POLLIN},
                                 {writer ? writer.flush_request_fd() : -1, POLLIN}}};
      poll(fds.data(), fds.size(), -1);
      try {
        if (auto next = listener_.next({.flush_requests = FlushRequests::kAnswer}, kNoWait)) {
          writer = std::move(*next);
          writer.start(writer.offer(region_));
        }
        const auto event = writer ? writer.next_event(kNoWait) : std::nullopt;
        if (event && event != Event::kEstablished) writer = {};
      } catch (const Error& error) {
        std::fprintf(stderr, "Dropping a writer: %s\n", error.what());
        writer = {};
      }
    }
  }

 private:
  Peer peer_;
  LocalRegion region_;
  Listener listener_;
};

class Writer {
 public:
  // Goes on from the tail that the server has. With Flush::kVisible it makes nothing durable, which
  // only a loss of power shows.
  Writer(const std::string& address, const std::string& port, bool native_verbs = true,
         Flush flush_type = Flush::kPersistent)
      : flush_type_(flush_type),
        peer_(address, Side::kRemote),
        region_(peer_, buffer_, Usage::kReadDestination | Usage::kWriteSource),
        connection_(peer_, address, port,
                    {.native_verbs = native_verbs, .flush_requests = FlushRequests::kSend}) {
    connection_.establish();
    log_ = RemoteRegion::from_offer(connection_.private_data());
    connection_.read(region_.span(0, kTailSize), log_.span()).or_throw();
    await();
    std::memcpy(&tail_, buffer_.data(), kTailSize);
  }

  // Returns when the record is durable. After an exception, make a new Writer.
  void append(std::string_view text) {
    const auto length = static_cast<uint32_t>(text.size());
    const LocalSpan record = region_.span(0, sizeof length + text.size());
    const RemoteSpan place = log_.span(kTailSize + tail_, record.size);
    std::memcpy(buffer_.data(), &length, sizeof length);
    std::memcpy(buffer_.data() + sizeof length, text.data(), length);

    connection_.write(place, record, kQuiet).or_throw();
    flush(place);
    tail_ += record.size;
    connection_.atomic_write(log_.span(), tail_, kQuiet).or_throw();
    flush(log_.span(0, kTailSize));
  }

 private:
  void flush(RemoteSpan range) {
    connection_.flush(range, flush_type_).or_throw();
    await();
  }

  // A server that dies between a flush request and its reply causes no completion.
  void await() {
    constexpr Timeout kPatience{30'000};
    constexpr Timeout kStep{20};
    for (Timeout waited{0}; waited < kPatience; waited += kStep) {
      if (const auto done = connection_.cq().next(kStep)) {
        if (done->ok()) return;
        throw std::runtime_error(ibv_wc_status_str(done->status));
      }
      if (connection_.next_event(kNoWait)) break;
    }
    throw std::runtime_error("the server has gone");
  }

  Flush flush_type_;
  std::vector<std::byte> buffer_ = std::vector<std::byte>(sizeof(uint32_t) + kMaxText);
  Peer peer_;
  LocalRegion region_;
  Connection connection_;
  RemoteRegion log_;
  uint64_t tail_ = 0;
};

}  // namespace durable_log
