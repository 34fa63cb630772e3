// An Endpoint in another process.
#pragma once

#include "support/endpoint.hpp"
#include "support/process.hpp"

namespace hv::test {

// Make every Peer before the test opens the device, so that it inherits nothing of the library's.
class Peer : public Process {
 public:
  explicit Peer(const Options& options = {});

  // Runs `function(Endpoint&)` in the peer and returns its result; see Process.
  template <class Function>
  auto operator()(Function function) {
    return call([function, endpoint = endpoint_] { return function(*endpoint); });
  }

  // The same without waiting. Collect the outcome with result().
  template <class Function>
  void launch(Function function) {
    start([function, endpoint = endpoint_] { return function(*endpoint); });
  }

  // Shorthands for the commonest calls.
  size_t add_qp();
  Card card(size_t index = 0);
  void connect(const Card& remote, size_t index = 0, ibv_qp_state until = IBV_QPS_RTS);
  ibv_qp_state state(size_t index = 0);
  void post(const Request& request);
  ibv_wc_status execute(const Request& request);
  void receive(const Receive& entry);
  ibv_wc next();
  ibv_wc next_receive();
  bool receives_nothing();
  ibv_event_type next_event();
  void fill(size_t offset, size_t length, uint32_t seed);
  bool holds(size_t offset, size_t length, uint32_t seed);
  // Whether the whole buffer still reads as zeros.
  bool untouched();
  uint64_t word(size_t offset);
  // Registers part of the buffer once more, until the peer finishes.
  ibv_mr expose(size_t offset, size_t length, unsigned access = kFullAccess);

 private:
  Endpoint* endpoint_;  // an address in the peer
};

// A connected peer and endpoint: `auto [peer, self] = Pair();`
struct Pair {
  explicit Pair(const Options& both = {}) : Pair(both, both) {}
  Pair(const Options& of_peer, const Options& of_self) : peer(of_peer), self(of_self) {
    join(peer, self);
  }

  Peer peer;
  Endpoint self;
};

}  // namespace hv::test
