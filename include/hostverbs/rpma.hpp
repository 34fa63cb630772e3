// Remote memory over RDMA: connect, register, read, write, and flush to durability.
//
// Errors are thrown as rpma::Error. A full queue and a time-out are results, not errors.
// Any thread may post and poll at any time. A descriptor takes one waiting thread at a time.
#pragma once

#include <infiniband/verbs.h>

#include <array>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <memory>
#include <optional>
#include <span>
#include <stdexcept>
#include <string>
#include <system_error>

namespace hostverbs::internal {
struct Access;
class Cq;
struct Domain;
class Link;
struct Port;
struct Region;
struct Srq;
}  // namespace hostverbs::internal

namespace hostverbs::rpma {

// Errors

enum class Errc {
  kInvalid,          // An argument or a descriptor is wrong. Nothing was posted.
  kUnsupported,      // The device or the target cannot do it. Nothing was posted.
  kProvider,         // A call to verbs, librdmacm or the system failed.
  kNoMemory,         // The device has no room for another peer.
  kTryAgain,         // Only from Posted::or_throw.
  kNotConnected,     // Only from Connection::establish.
  kSharedChannel,    // The CQs share a descriptor: wait on the connection.
  kUnsharedChannel,  // The CQs have a descriptor each: wait on one of them.
};

class [[gnu::visibility("default")]] Error : public std::runtime_error {
 public:
  Error(Errc kind, const std::string& what, int cause = 0);
  ~Error() override;

  [[nodiscard]] Errc kind() const { return kind_; }
  // The errno of the call that failed, if one did.
  [[nodiscard]] std::error_code cause() const { return {cause_, std::generic_category()}; }

 private:
  Errc kind_;
  int cause_;
};

namespace detail {

[[noreturn]] void fail(Errc kind, const char* what);
[[noreturn]] void fail_range(uint64_t offset, uint64_t length, uint64_t size);
void release(std::shared_ptr<void> state);

inline void check_range(uint64_t offset, uint64_t length, uint64_t size) {
  if (offset > size || length > size - offset) fail_range(offset, length, size);
}

// Each object keeps alive what it was made from, so owners may be destroyed in any order. An empty
// owner, whether default, moved from or closed, throws kInvalid when used.
template <class State>
class Owner {
 public:
  Owner() = default;
  Owner(Owner&&) noexcept = default;
  Owner& operator=(Owner&&) noexcept = default;

  explicit operator bool() const { return state_ != nullptr; }

  // Does all that the destructor does, and then throws the first error that it met.
  void close() { release(std::move(state_)); }

 protected:
  friend internal::Access;

  [[nodiscard]] State& state() const {
    if (!state_) fail(Errc::kInvalid, "the handle is empty");
    return *state_;
  }

  std::shared_ptr<State> state_;
};

}  // namespace detail

// Waiting

using Timeout = std::chrono::milliseconds;
inline constexpr Timeout kNoWait{0};
inline constexpr Timeout kForever = Timeout::max();
// Waits as librpma does: one read of the descriptor, which obeys O_NONBLOCK and ends at a signal.
// A CQ's event may then have no completion behind it.
inline constexpr Timeout kOneEvent = Timeout::min();

// Peers

// What a target declares about its machine. It travels as librpma's one byte.
struct PeerConfig {
  // Whether a write that has reached persistent memory's controller survives a loss of power.
  bool direct_write_to_pmem = false;

  [[nodiscard]] std::array<std::byte, 1> descriptor() const;
  static PeerConfig from_descriptor(std::span<const std::byte> bytes);
};

enum class Side { kLocal, kRemote };

// The device that has a local address, or that reaches a remote one. librdmacm owns it.
ibv_context* find_device(const std::string& address, Side side);
bool supports_on_demand_paging(ibv_context* device);

// This process on one device. A region works only with connections of its own peer.
class Peer : public detail::Owner<internal::Domain> {
 public:
  Peer() = default;
  explicit Peer(ibv_context* device);
  Peer(const std::string& address, Side side) : Peer(find_device(address, side)) {}
};

// Memory

enum class Usage : uint16_t {
  kNone = 0,
  kReadSource = 1 << 0,        // Others read it.
  kReadDestination = 1 << 1,   // Our reads, and the old values of our atomics, land in it.
  kWriteSource = 1 << 2,       // We write from it.
  kWriteDestination = 1 << 3,  // Others write it.
  kFlushVisible = 1 << 4,      // Others flush it. Either flush also lets them read it.
  kFlushPersistent = 1 << 5,
  kSend = 1 << 6,
  kReceive = 1 << 7,
  kAtomic = 1 << 8 | kReadSource | kWriteDestination,  // Fetch-and-add, compare-and-swap.
};

constexpr Usage operator|(Usage a, Usage b) {
  return static_cast<Usage>(static_cast<uint16_t>(a) | static_cast<uint16_t>(b));
}
constexpr bool has(Usage all, Usage part) {
  return (static_cast<uint16_t>(all) & static_cast<uint16_t>(part)) == static_cast<uint16_t>(part);
}

// A range of a region. It is a plain value: once its region has gone, operations on it fail.
template <Side>
struct Span {
  uint64_t address = 0;
  uint64_t size = 0;
  uint32_t key = 0;
  Usage usage = Usage::kNone;

  [[nodiscard]] Span subspan(uint64_t offset, uint64_t length) const {
    detail::check_range(offset, length, size);
    return {address + offset, length, key, usage};
  }
};
using LocalSpan = Span<Side::kLocal>;
using RemoteSpan = Span<Side::kRemote>;

// librpma's description of a region: little-endian u64 address, u64 length, u32 rkey, u8 usage.
using Descriptor = std::array<std::byte, 21>;
// A descriptor, and a byte that says which flush methods and atomics the target serves.
using Offer = std::array<std::byte, 22>;

// Registered memory. The caller keeps the memory itself, for as long as the region exists.
class LocalRegion : public detail::Owner<internal::Region> {
 public:
  LocalRegion() = default;
  LocalRegion(const Peer& peer, std::span<std::byte> memory, Usage usage);

  [[nodiscard]] std::span<std::byte> bytes() const;
  [[nodiscard]] LocalSpan span() const {
    static_cast<void>(state());
    return whole_;
  }
  [[nodiscard]] LocalSpan span(size_t offset, size_t length) const {
    return span().subspan(offset, length);
  }
  // For librpma's peers. Others learn more from Connection::offer.
  [[nodiscard]] Descriptor descriptor() const;
  // ibv_advise_mr on a range.
  void advise(size_t offset, size_t length, ibv_advise_mr_advice advice, uint32_t flags) const;

 private:
  LocalSpan whole_;
};

// Another peer's region. Both parsers ignore bytes past the end, since private data is padded.
class RemoteRegion {
 public:
  RemoteRegion() = default;
  RemoteRegion(RemoteRegion&&) noexcept = default;
  RemoteRegion& operator=(RemoteRegion&&) noexcept = default;
  static RemoteRegion from_descriptor(std::span<const std::byte> bytes);
  static RemoteRegion from_offer(std::span<const std::byte> bytes);

  [[nodiscard]] uint64_t size() const { return whole_.size; }
  [[nodiscard]] RemoteSpan span() const { return whole_; }
  [[nodiscard]] RemoteSpan span(uint64_t offset, uint64_t length) const {
    return whole_.subspan(offset, length);
  }

 private:
  explicit RemoteRegion(RemoteSpan whole) : whole_(whole) {}
  RemoteSpan whole_;
};

// The local side of an operation: `{}`, one span, or several to scatter or gather.
// Use it only as a parameter, since it points to its arguments.
struct Pieces {
  Pieces() = default;
  Pieces(const LocalSpan& one) : spans(&one, 1) {}
  Pieces(std::initializer_list<LocalSpan> several) : spans(several) {}
  Pieces(std::span<const LocalSpan> several) : spans(several) {}

  std::span<const LocalSpan> spans;
};

// Completions

enum class Operation : uint8_t {
  kRead,
  kWrite,
  kAtomicWrite,
  kFetchAdd,
  kCompareSwap,
  kFlush,
  kSend,
  kReceive,
  kReceiveWrite,  // A write with an immediate has used up a receive.
};

struct Completion {
  uint64_t context = 0;
  Operation operation = {};
  ibv_wc_status status = {};
  uint32_t length = 0;  // Of a read, or of what a receive got.
  std::optional<uint32_t> immediate;
  uint32_t qp_number = 0;  // Tells the connections of a shared receive queue apart.
  uint32_t vendor_error = 0;

  [[nodiscard]] bool ok() const { return status == IBV_WC_SUCCESS; }
};

class CompletionQueue : public detail::Owner<internal::Cq> {
 public:
  // These three never block. The last gives the entries in the form that verbs has.
  std::optional<Completion> poll();
  size_t poll(std::span<Completion> completions);
  size_t poll(std::span<ibv_wc> completions);

  // Whether there is a completion to poll. Takes the descriptor's event, and arms the next.
  bool wait(Timeout timeout = kForever);
  // Polls, and waits if it must.
  std::optional<Completion> next(Timeout timeout = kForever);
  // When this is readable, call wait(kNoWait), and then poll until the queue is empty.
  [[nodiscard]] int fd() const;
};

// What a post returns. False means "try again": the queue is full, and nothing was posted.
struct [[nodiscard]] Posted {
  bool posted;

  explicit operator bool() const { return posted; }
  // For a caller who knows that there is room.
  void or_throw() const {
    if (!posted) detail::fail(Errc::kTryAgain, "the queue is full");
  }
};

// Connections

struct SharedReceiveConfig {
  uint32_t rq_size = 20;
  uint32_t rcq_size = 20;  // With 0, receives complete on the CQs of their connections.
  uint32_t max_pieces = 4;
};

// Receives for several connections.
class SharedReceiveQueue : public detail::Owner<internal::Srq> {
 public:
  SharedReceiveQueue() = default;
  explicit SharedReceiveQueue(const Peer& peer, const SharedReceiveConfig& config = {});

  Posted receive(Pieces into, uint64_t context = 0);
  // Empty if rcq_size is 0.
  [[nodiscard]] CompletionQueue receive_cq() const;
};

// A connection's part in FlushMethod::kRequest. With a part, its receive queue and a separate
// receive CQ carry the requests and replies, so it takes no messages and no immediates.
enum class FlushRequests { kNone, kSend, kAnswer };

struct ConnectionConfig {
  Timeout resolve_timeout{1000};
  uint32_t sq_size = 10;
  uint32_t rq_size = 10;
  uint32_t cq_size = 10;        // Raised to all that the queues can put into it.
  uint32_t rcq_size = 0;        // Above 0, receives complete on a CQ of their own.
  bool shared_channel = false;  // One descriptor for both CQs.
  const SharedReceiveQueue* srq = nullptr;
  uint32_t max_pieces = 4;
  // The library asks for a completion itself after this many operations without one. It is at most
  // sq_size, and 0 means half of that.
  uint32_t signal_interval = 0;
  bool native_verbs = true;  // Use FLUSH and ATOMIC WRITE where both ends have them.
  FlushRequests flush_requests = FlushRequests::kNone;
};

enum class Event { kEstablished, kClosed, kLost, kRejected, kUnreachable };

// A failure always has a completion, and so has each operation behind it.
enum class Report : uint8_t { kAlways, kOnError };

struct Options {
  uint64_t context = 0;
  Report report = Report::kAlways;
};
inline constexpr Options kQuiet{.report = Report::kOnError};

enum class Flush { kVisible, kPersistent };

// The best first.
enum class FlushMethod {
  kNative,   // The FLUSH verb.
  kRead,     // A read behind the writes. Persistent only with PeerConfig::direct_write_to_pmem.
  kRequest,  // The target replies after msync. Posts give "try again" until the flush completes.
};

enum class Ready { kNone, kCq, kReceiveCq };

// A reliable connection. It begins unconnected, so that receives and offers can come first.
class Connection : public detail::Owner<internal::Link> {
 public:
  Connection() = default;
  // The active side. Listener::next gives the passive one.
  Connection(const Peer& peer, const std::string& address, const std::string& port,
             const ConnectionConfig& config = {});

  // Connects, or accepts, and the outcome is the first event. There is room for 56 bytes of private
  // data when connecting, and for 196 when accepting.
  void start(std::span<const std::byte> private_data = {});
  // Starts, and waits for the outcome.
  void establish(std::span<const std::byte> private_data = {}, Timeout timeout = kForever);
  // Fails what is still posted. Both sides then get kClosed.
  void disconnect();

  // Answers flush requests while it waits.
  std::optional<Event> next_event(Timeout timeout = kForever);
  // When one of these is readable, call next_event(kNoWait). The second is -1 without
  // FlushRequests::kAnswer.
  [[nodiscard]] int event_fd() const;
  [[nodiscard]] int flush_request_fd() const;

  // What the other side sent, perhaps padded. The active side has it once established.
  [[nodiscard]] std::span<const std::byte> private_data() const;
  [[nodiscard]] uint32_t qp_number() const;

  // Describes a region for the other side, and lets its flush requests reach that region.
  [[nodiscard]] Offer offer(const LocalRegion& region);
  // Takes the other side's declaration.
  void apply(PeerConfig remote);

  // Each call gives another handle to the same queue.
  [[nodiscard]] CompletionQueue cq() const;
  // Empty if rcq_size is 0, or if the shared receive queue has a CQ.
  [[nodiscard]] CompletionQueue receive_cq() const;
  // With shared_channel, these stand in for CompletionQueue's wait and fd.
  Ready wait(Timeout timeout = kForever);
  [[nodiscard]] int completion_fd() const;

  // The local pieces set the length, and the remote span must have room for it.
  Posted read(Pieces into, const RemoteSpan& from, Options options = {});
  Posted write(const RemoteSpan& to, Pieces from, Options options = {});
  Posted write_with_immediate(const RemoteSpan& to, Pieces from, uint32_t immediate,
                              Options options = {});
  Posted send(Pieces from, Options options = {});
  Posted send_with_immediate(Pieces from, uint32_t immediate, Options options = {});
  Posted receive(Pieces into, uint64_t context = 0);

  // These act on the span's first 8 bytes, which must be aligned. An atomic write takes effect
  // after the flushes before it.
  Posted atomic_write(const RemoteSpan& to, uint64_t value, Options options = {});
  Posted atomic_write(const RemoteSpan& to, const LocalSpan& from, Options options = {});
  Posted fetch_add(const RemoteSpan& at, uint64_t addend, const LocalSpan& old,
                   Options options = {});
  Posted compare_swap(const RemoteSpan& at, uint64_t expected, uint64_t desired,
                      const LocalSpan& old, Options options = {});

  // Completes on cq() once this connection's earlier writes to the range are visible, or durable.
  // Throws kUnsupported where no method is valid.
  Posted flush(const RemoteSpan& range, Flush type, Options options = {});
  [[nodiscard]] std::optional<FlushMethod> flush_method(const RemoteSpan& range, Flush type) const;

  // After "try again": sleeps until the send queue has room. False at the time-out, and also when
  // only polling cq() can make room. It takes cq()'s events, as a wait does.
  bool wait_for_room(Timeout timeout = kForever);
};

class Listener : public detail::Owner<internal::Port> {
 public:
  Listener() = default;
  // Port "0" takes a free one.
  Listener(const Peer& peer, const std::string& address, const std::string& port);

  // The next request. Starting the connection accepts it, and destroying it unstarted rejects it.
  std::optional<Connection> next(const ConnectionConfig& config = {}, Timeout timeout = kForever);
  [[nodiscard]] uint16_t port() const;
  // Readable while a request waits.
  [[nodiscard]] int fd() const;
};

}  // namespace hostverbs::rpma
