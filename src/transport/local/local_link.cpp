#include "transport/local/local_link.hpp"

#include <sys/prctl.h>

#include <charconv>

#include "os/format.hpp"
#include "os/process.hpp"
#include "os/random.hpp"
#include "os/unix_socket.hpp"

namespace hv::transport {
namespace {

// How long connecting a QP waits for its peer's Hello. A peer that is running takes microseconds.
constexpr os::Duration kIntroduction = std::chrono::milliseconds(500);

constexpr size_t kLongestIpcMessage = sizeof(IpcMessage) + IpcMessage::kLongestBody;

// No user id in the name: QP numbers are unique on a host, whoever has them.
std::string name_of(uint32_t block) { return os::format("hostverbs/qp/{}", block); }

// Under Yama only our ancestors may use process_vm_writev on us. This adds the process that
// `hostverbs run` started, and its descendants. Other peers use the request ring.
void admit_relatives() {
  if (const pid_t first = os::run_pid(); first != 0 && os::is_ancestor(first))
    prctl(PR_SET_PTRACER, first, 0, 0, 0);  // It fails without Yama.
}

bool is_one_process(const Peer& one, const Peer& other) {
  return &one == &other || (one.pid() != 0 && one.pid() == other.pid());
}

}  // namespace

LocalLink::Connection::Connection(LocalLink& link, os::Fd socket)
    : token(link.tokens_),
      peer(std::make_shared<Peer>(link.driver_, link.server_, std::move(socket), token)),
      watch(link.driver_.loop, peer->fd(), [&link, name = uint32_t{token}] { link.hear(name); }) {}

LocalLink::LocalLink(verbs::Driver& driver, Peer::Reader reader)
    : driver_(driver),
      reader_(std::move(reader)),
      ipc_buffer_(os::Mapping::zeroed(kLongestIpcMessage)),
      listener_(claim_block()) {
  admit_relatives();
}

void LocalLink::listen() {
  accepting_.emplace(driver_.loop, listener_.get(), [this] {
    os::Fd socket = os::accept_from(listener_);
    if (!socket && errno != EAGAIN) refuse(errno, {Reason::kSystemCall, "accept"});
    const std::lock_guard lock(mutex_);
    try {
      if (socket) add(std::move(socket));
    } catch (const os::Error&) {
      // Too many peers. The new peer finds its socket closed.
    }
  });
}

os::Fd LocalLink::claim_block() {
  // From a random start, so that a dead process's numbers are not soon seen again.
  const uint64_t start = os::random_bits() % kBlocks;
  for (uint32_t i = 0; i < kBlocks; ++i) {
    block_ = static_cast<uint32_t>(1 + (start + i) % kBlocks);
    if (os::Fd listener = os::listen_on(name_of(block_))) return listener;
    if (errno != EADDRINUSE) refuse(errno, {Reason::kSystemCall, "binding a Unix socket"});
  }
  refuse(ENOMEM, {Reason::kPastLimit, "processes with the device open", kBlocks + 1, kBlocks});
}

std::shared_ptr<Peer> LocalLink::add(os::Fd socket, uint32_t block) {
  auto connection = std::make_unique<Connection>(*this, std::move(socket));
  connection->block = block;
  const queue::Token token = connection->token;
  return connections_.emplace(token, std::move(connection)).first->second->peer;
}

std::shared_ptr<Peer> LocalLink::find(uint32_t block, Fault& why) {
  const std::lock_guard lock(mutex_);
  if (const auto known = by_block_.find(block); known != by_block_.end()) return known->second;
  why = {Reason::kPeerMissing, "dest_qp_num"};
  try {
    if (os::Fd socket = os::connect_to(name_of(block)))
      return by_block_[block] = add(std::move(socket), block);
    if (errno != ECONNREFUSED) why = {Reason::kSystemCall, "connect", static_cast<uint64_t>(errno)};
  } catch (const os::Error& refusal) {
    why = fault_of(refusal);
  } catch (const std::bad_alloc&) {
    why = {Reason::kSystemCall, "malloc"};
  }
  by_block_.erase(block);
  return nullptr;
}

std::shared_ptr<Peer> LocalLink::find_ready(uint32_t block, Outcome& wait) {
  Fault why;
  const std::shared_ptr<Peer> peer = find(block, why);
  const Peer::State state = peer ? peer->state() : Peer::State::kUnmapped;
  if (state < Peer::State::kReady) wait = peer->await_greeting();
  if (!peer && why.reason == Reason::kSystemCall) wait = Outcome::unanswered(why);
  return state == Peer::State::kReady && peer->alive() ? peer : nullptr;
}

// Whether a peer really holds the block that its Hello names. Another user could name any block, so
// connect to the block's socket and compare. Process ids mean nothing across pid namespaces, so the
// same user is enough.
bool LocalLink::holds_its_block(const Peer& peer) {
  Fault why;
  const std::shared_ptr<Peer> holder = find(peer.block(), why);
  return holder && (is_one_process(peer, *holder) || peer.user() == holder->user());
}

void LocalLink::hear(queue::Token token) {
  std::unique_lock lock(mutex_);
  Connection& connection = *connections_.at(token);
  const std::shared_ptr<Peer> peer = connection.peer;
  lock.unlock();
  const auto read = [&](uint32_t block, bool trusted, const IpcMessage& ipc,
                        std::span<const std::byte> body) {
    if (!connection.proven) connection.proven = trusted || holds_its_block(*peer);
    // No connected QP takes packets from a block that nobody can hold.
    reader_(connection.proven ? block : kBlocks + 1, trusted, ipc, body);
  };
  const bool was_ready = peer->state() >= Peer::State::kReady;
  if (!peer->hear({ipc_buffer_.data(), kLongestIpcMessage}, std::cref(read))) {
    peer->close();
    lock.lock();
    std::erase_if(by_block_, [&](const auto& entry) { return entry.second == peer; });
    lock.unlock();
    // The peer's token stays taken until nothing in our queues bears it.
    peer->forget(token);
    lock.lock();
    const uint32_t block = connections_.extract(token).mapped()->block;
    // Two processes that connect to each other at once have two sockets.
    const bool last = std::ranges::none_of(
        connections_, [&](const auto& other) { return other.second->block == block; });
    lock.unlock();
    if (last && block != 0) {
      reader_(block, peer->trusted(), {.kind = IpcMessage::Kind::kLeft}, {});
      if (driver_.management) driver_.management->lose(block);
    }
  } else if (!was_ready) {
    lock.lock();
    uint32_t& block = connection.block;
    if (block == 0) block = peer->block();
    const auto holder = by_block_.find(block);
    const bool known =
        block != 0 &&
        (peer->trusted() || (holder != by_block_.end() && is_one_process(*peer, *holder->second)));
    // If two sockets lead to a peer and one stays unmapped, that one decides, since both ends learn
    // of it.
    const bool unmapped = known && peer->state() == Peer::State::kUnmapped;
    if (known) by_block_.try_emplace(block, peer);
    if (unmapped) by_block_[block] = peer;
    lock.unlock();
    if (unmapped) driver_.background.reopen_paths(block);
  }
  if (!was_ready) greeted_.notify_all();
  // Seq_cst: pairs with the store in Peer::notify(), whose sender found our socket full.
  if (driver_.shared.missed_wake_up.exchange(0, std::memory_order_seq_cst)) {
    queue::Token last = 0;
    while (const std::shared_ptr<Peer> other = next_mapped(last)) other->catch_up();
    driver_.background.attend({verbs::WakeUp::Kind::kEverything});
  }
}

std::optional<verbs::MappedProcess> LocalLink::mapped_process(uint32_t block) {
  const std::lock_guard lock(mutex_);
  const auto known = by_block_.find(block);
  if (known == by_block_.end() || !known->second->mapped()) return std::nullopt;
  const Peer::Side& side = known->second->side();
  return verbs::MappedProcess{known->second,        side.segment, side.fd.get(),
                              known->second->pid(), side.thread,  &known->second->page()};
}

bool LocalLink::reach(uint32_t block) {
  Fault why;
  return find(block, why) != nullptr;
}

bool LocalLink::post(uint32_t block, const IpcMessage& ipc, std::span<const std::byte> body) {
  Fault why;
  const std::shared_ptr<Peer> peer = find(block, why);
  return peer && peer->post(ipc, body);
}

bool LocalLink::is_unmapped(uint32_t block) {
  Fault why;
  const std::shared_ptr<Peer> peer = find(block, why);
  // Refuse now: later the program could only be told that its peer does not answer.
  if (!peer && why.reason == Reason::kSystemCall && (why.seen == EMFILE || why.seen == ENFILE))
    refuse(static_cast<int>(why.seen), why);
  return peer && (driver_.profile.packets_only || peer->state() == Peer::State::kUnmapped);
}

void LocalLink::join_multicast() {
  if (driver_.profile.packets_only)
    refuse(EOPNOTSUPP, {Reason::kUnsupported, "multicast under a fault that needs packets"});
  const std::lock_guard once(joining_);
  if (multicast_name_) return;
  const auto name = [](uint32_t block) { return os::format("hostverbs/multicast/{}", block); };
  // Binding comes before looking, so of two processes at least one sees the other.
  multicast_name_ = os::datagram_socket(name(block_));
  if (!multicast_name_) refuse(errno, {Reason::kSystemCall, "binding a Unix socket"});
  for (uint32_t block = 1; block <= kBlocks; ++block) {
    if (os::is_bound(name(block))) introduce(block << kQpIndexBits);
  }
}

uint32_t LocalLink::next_member(const os::Address& group, uint32_t after) {
  uint32_t lowest = kMulticastQpn;
  queue::Token token = 0;
  while (const std::shared_ptr<Peer> peer = next_mapped(token)) {
    lowest = std::min(lowest, peer->side().shared.groups.next(group, after));
  }
  return lowest;
}

void LocalLink::introduce(uint32_t qpn) {
  Fault why;
  const std::shared_ptr<Peer> peer = find(block_of(qpn), why);
  if (!peer) return;
  std::unique_lock lock(mutex_);
  greeted_.wait_until(lock, peer->since() + kIntroduction,
                      [&] { return peer->closed() || peer->state() >= Peer::State::kReady; });
}

std::shared_ptr<Peer> LocalLink::next_mapped(queue::Token& token) {
  const std::lock_guard lock(mutex_);
  for (auto entry = connections_.upper_bound(token); entry != connections_.end(); ++entry) {
    token = entry->first;
    if (entry->second->peer->mapped()) return entry->second->peer;
  }
  return nullptr;
}

[[gnu::noinline]] unsigned LocalLink::wake_requesters() {
  unsigned woken = 0;
  queue::Token token = 0;
  while (const std::shared_ptr<Peer> peer = next_mapped(token)) {
    if (!peer->side().shared.wants_wake) continue;
    peer->side().shared.wants_wake = 0;
    peer->notify({verbs::WakeUp::Kind::kRetry});
    ++woken;
  }
  return woken;
}

void LocalLink::broadcast(verbs::WakeUp wake_up) {
  queue::Token token = 0;
  while (const std::shared_ptr<Peer> peer = next_mapped(token)) {
    const bool concerned = wake_up.kind == verbs::WakeUp::Kind::kChannelGone
                               ? peer->end_loan(wake_up.name)
                               : peer->side().block != block_;
    if (concerned) peer->notify(wake_up);
  }
}

verbs::Grace LocalLink::await_hazards(const verbs::Revoked& revoked, os::Instant deadline,
                                      verbs::Grace::Stopped stopped) {
  verbs::Grace grace;
  const auto await = [&](shm::HazardTable& hazards, const std::shared_ptr<Peer>& peer) {
    return hazards.await(revoked, block_, !peer, [&](shm::HazardRecord& record, const auto& done) {
      for (os::Backoff backoff; !done(); backoff.pause()) {
        if (backoff.spinning()) continue;
        if (peer && peer->gone()) break;
        if (!peer && stopped == verbs::Grace::Stopped::kCancelOwnToo && backoff.sleeping()) break;
        if (peer && stopped != verbs::Grace::Stopped::kAwait &&
            record.cancel([&] { return peer->is_stopped(); })) {
          // Relaxed: only the number is used.
          grace.stragglers.push_back({&record, record.cancelled_at.load(std::memory_order_relaxed),
                                      [peer, done] { return done() || peer->gone(); }});
          break;
        }
        if (os::Clock::now() >= deadline) return grace.over = false;
      }
      return true;
    });
  };
  // A peer that is mapped after this loop has passed it sees the revocation.
  queue::Token token = 0;
  while (const std::shared_ptr<Peer> peer = next_mapped(token)) {
    if (peer->side().block != block_ && !await(peer->side().shared.hazards, peer)) return grace;
  }
  await(driver_.shared.hazards, nullptr);
  return grace;
}

}  // namespace hv::transport
