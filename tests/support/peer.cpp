#include "support/peer.hpp"

#include <stdexcept>

namespace hv::test {

Peer::Peer(const Options& options) {
  if (open_contexts() != 0) throw std::logic_error("make peers before opening the device");
  endpoint_ = call([=] { return keep(std::make_unique<Endpoint>(options)).get(); });
}

size_t Peer::add_qp() {
  return (*this)([](Endpoint& e) { return e.add_qp(); });
}

Card Peer::card(size_t index) {
  return (*this)([=](Endpoint& e) { return e.card(index); });
}

void Peer::connect(const Card& remote, size_t index, ibv_qp_state until) {
  (*this)([=](Endpoint& e) { e.connect(remote, index, until); });
}

ibv_qp_state Peer::state(size_t index) {
  return (*this)([=](Endpoint& e) { return state_of(e.qp(index)); });
}

void Peer::post(const Request& request) {
  (*this)([=](Endpoint& e) { e.post(request); });
}

ibv_wc_status Peer::execute(const Request& request) {
  return (*this)([=](Endpoint& e) { return e.execute(request); });
}

void Peer::receive(const Receive& entry) {
  (*this)([=](Endpoint& e) { e.receive(entry); });
}

ibv_wc Peer::next() {
  return (*this)([](Endpoint& e) { return e.next(); });
}

ibv_wc Peer::next_receive() {
  return (*this)([](Endpoint& e) { return e.next_receive(); });
}

bool Peer::receives_nothing() {
  return (*this)([](Endpoint& e) { return stays_empty(e.recv_cq()); });
}

ibv_event_type Peer::next_event() {
  return (*this)([](Endpoint& e) { return test::next_event(e.context).event_type; });
}

void Peer::fill(size_t offset, size_t length, uint32_t seed) {
  (*this)([=](Endpoint& e) { test::fill(e.buffer.part(offset, length), seed); });
}

bool Peer::holds(size_t offset, size_t length, uint32_t seed) {
  return (*this)([=](Endpoint& e) { return test::holds(e.buffer.part(offset, length), seed); });
}

bool Peer::untouched() {
  return (*this)([](Endpoint& e) { return test::holds(e.buffer.all(), 0); });
}

uint64_t Peer::word(size_t offset) {
  return (*this)([=](Endpoint& e) { return e.buffer.word(offset); });
}

ibv_mr Peer::expose(size_t offset, size_t length, unsigned access) {
  return (*this)([=](Endpoint& e) {
    return *keep(register_memory(e.pd, e.buffer.part(offset, length), access));
  });
}

}  // namespace hv::test
