// The link between the processes of one host: who they are, and which of them we know.
#pragma once

#include <condition_variable>
#include <map>

#include "transport/local/peer.hpp"

namespace hv::transport {

// Thread-safe: `mutex_` guards its tables of peers.
class LocalLink final : public IpcSender, public verbs::Peers {
 public:
  // Claims a block of QP numbers. `reader` gets the IPC messages that arrive.
  LocalLink(verbs::Driver& driver, Peer::Reader reader);
  // Starts to accept peers. Call it once the driver has its links.
  void listen();

  [[nodiscard]] uint32_t block() const { return block_; }
  unsigned wake_requesters() override;
  bool serve(uint32_t ring) override { return server_.try_to_serve(ring); }
  void broadcast(verbs::WakeUp wake_up) override;
  std::optional<verbs::MappedProcess> mapped_process(uint32_t block) override;
  bool reach(uint32_t block);
  bool post(uint32_t block, const IpcMessage& ipc, std::span<const std::byte> body) override;
  void join_multicast() override;
  void introduce(uint32_t qpn) override;
  verbs::Grace await_hazards(const verbs::Revoked& revoked, os::Instant deadline,
                             verbs::Grace::Stopped stopped);
  // True if the holder of the block is known to share no memory with us.
  bool is_unmapped(uint32_t block);

  // The holder of a block, to which it connects if need be. Null, with `why` set, if there is none.
  std::shared_ptr<Peer> find(uint32_t block, Fault& why);
  std::shared_ptr<Peer> find_ready(uint32_t block, Outcome& wait) override;
  // The lowest QP number above `after` that is attached to a group, or kMulticastQpn.
  uint32_t next_member(const os::Address& group, uint32_t after);

 private:
  // One Unix socket to a peer, and the token by which our queues know that peer.
  struct Connection {
    Connection(LocalLink& link, os::Fd socket);

    PooledNumber token;
    std::shared_ptr<Peer> peer;
    os::EventLoop::Watch watch;
    uint32_t block = 0;   // Once it is known.
    bool proven = false;  // The peer is known to hold the block that it claims.
  };

  os::Fd claim_block();
  std::shared_ptr<Peer> add(os::Fd socket, uint32_t block = 0);
  void hear(queue::Token token);
  bool holds_its_block(const Peer& peer);
  // The mapped peer whose token follows `token`, which it advances.
  std::shared_ptr<Peer> next_mapped(queue::Token& token);

  verbs::Driver& driver_;
  Peer::Reader reader_;
  RingServer server_{driver_};
  os::Mapping ipc_buffer_;
  uint32_t block_ = 0;
  os::Fd listener_;
  std::mutex joining_;  // Serializes join_multicast(), and guards `multicast_name_`.
  os::Fd multicast_name_;

  std::mutex mutex_;  // Comes after all the locks of the verbs objects.
  std::condition_variable greeted_;
  NumberPool tokens_{"peers", 1, queue::kTokens - 1};
  std::map<queue::Token, std::unique_ptr<Connection>> connections_;
  std::map<uint32_t, std::shared_ptr<Peer>> by_block_;
  std::optional<os::EventLoop::Watch> accepting_;
};

}  // namespace hv::transport
