#include "promises/mirror.hpp"

#include <gtest/gtest.h>

#include <array>
#include <cstring>

#include "promises/controlled_peer.hpp"

namespace hv::test {
namespace {

size_t hash_of(const uint8_t* span) {
  return std::hash<std::string_view>()({reinterpret_cast<const char*>(span), Mirror::kSpan});
}

}  // namespace

Mirror::Mirror(Endpoint& requester, size_t qp)
    : self_(requester), qp_(qp), random_(seeded_random()) {
  fill(self_.buffer.part(0, kSpan), 1);
}

void Mirror::post_receives(Peer& target, uint32_t count, uint32_t stride, uint32_t wrap) {
  const uint64_t first = receives_.size();
  const auto offset_of = [=](uint64_t id) { return static_cast<uint32_t>(id * stride % wrap); };
  for (uint64_t id = first; id < first + count; ++id) receives_.push_back(offset_of(id));
  target([=](Endpoint& e) {
    for (uint64_t id = first; id < first + count; ++id)
      e.receive({.id = id, .length = kLongest, .offset = offset_of(id)});
  });
}

Request Mirror::outgoing(ibv_wr_opcode opcode, uint32_t offset, uint32_t length) {
  const uint32_t from = below(kSpan - length);
  std::memcpy(&copy_[offset], self_.buffer.data() + from, length);
  return {.op = opcode, .length = length, .offset = from, .remote_offset = offset, .qp = qp_};
}

void Mirror::await_success() const {
  if (const ibv_wc_status status = self_.next().status; status != IBV_WC_SUCCESS)
    throw FailedRequest(status);
}

void Mirror::check_fetched(uint64_t local, uint64_t offset, uint32_t length) const {
  const Bytes got = self_.buffer.part(local, length);
  if (std::memcmp(got.data(), &copy_[offset], length) == 0) return;
  const auto wrong = std::mismatch(got.begin(), got.end(), &copy_[offset]).first - got.begin();
  throw std::runtime_error("a fetch of " + std::to_string(length) + " bytes at " +
                           std::to_string(offset) + " is wrong from its byte " +
                           std::to_string(wrong) + ", after message " + std::to_string(messages_));
}

uint32_t Mirror::send(uint32_t length) {
  const uint32_t offset = receives_.at(messages_++);
  self_.post(outgoing(IBV_WR_SEND, offset, length));
  await_success();
  return offset;
}

void Mirror::write(uint32_t offset, uint32_t length) {
  self_.post(outgoing(kWrite, offset, length));
  await_success();
}

void Mirror::write_with_immediate(uint32_t offset, uint32_t length) {
  ++messages_;
  self_.post(outgoing(IBV_WR_RDMA_WRITE_WITH_IMM, offset, length));
  await_success();
}

void Mirror::read(uint32_t offset, uint32_t length) { read_through(qp_, offset, length); }

void Mirror::read_through(size_t qp, uint32_t offset, uint32_t length) {
  self_.post({.op = IBV_WR_RDMA_READ,
              .length = length,
              .offset = kSpan,
              .remote_offset = offset,
              .qp = qp});
  await_success();
  check_fetched(kSpan, offset, length);
}

void Mirror::add(uint32_t offset) {
  offset -= offset % 8;
  const uint64_t addend = random_();
  self_.post({.op = IBV_WR_ATOMIC_FETCH_AND_ADD,
              .offset = kSpan,
              .remote_offset = offset,
              .compare_add = addend,
              .qp = qp_});
  await_success();
  check_fetched(kSpan, offset, 8);
  const uint64_t sum = self_.buffer.word(kSpan) + addend;
  std::memcpy(&copy_[offset], &sum, sizeof sum);
}

void Mirror::list(ibv_wr_opcode opcode, uint32_t offset, uint32_t count) {
  constexpr uint32_t kMostBytes = 600;
  std::vector<Request> requests(count);
  std::vector<ibv_sge> sges(count);
  std::vector<ibv_send_wr> wrs(count);
  for (uint32_t i = 0; i < count; ++i) {
    const uint32_t at = offset + below(2 * kMostBytes);
    const uint32_t length = 1 + below(below(2) == 0 ? 32 : kMostBytes);
    Request& request = requests[i];
    request = opcode == kWrite ? outgoing(kWrite, at, length)
                               : Request{.op = opcode,
                                         .length = length,
                                         .offset = kSpan + i * kMostBytes,
                                         .remote_offset = at,
                                         .qp = qp_};
    if (i + 1 < count) request.flags = 0;
    sges[i] = self_.sge(request.offset, length);
    wrs[i] = self_.work_request(request);
    wrs[i].sg_list = &sges[i];
    wrs[i].num_sge = 1;
    if (i > 0) wrs[i - 1].next = &wrs[i];
  }
  ibv_send_wr* bad = nullptr;
  require_zero(ibv_post_send(self_.qp(qp_), wrs.data(), &bad), "ibv_post_send");
  await_success();
  if (opcode == kWrite) return;
  for (const Request& one : requests) check_fetched(one.offset, one.remote_offset, one.length);
}

uint32_t Mirror::any_length() {
  constexpr std::array kLimits{8U, 32U, 32U, 512U, 512U, 4096U, 8192U, 40'000U, 65'536U, kLongest};
  const uint32_t limit = kLimits[below(kLimits.size())];
  return below(4) == 0 ? limit : 1 + below(limit);
}

void Mirror::any_copy() {
  const uint32_t offset = below(4096);
  const uint32_t choice = below(8);
  if (choice < 4) return write(offset, any_length());
  if (choice < 6) return read(offset, any_length());
  list(choice == 6 ? kWrite : IBV_WR_RDMA_READ, offset, 2 + below(40));
}

void Mirror::expect_same(Peer& target) const {
  EXPECT_EQ(target([](Endpoint& e) { return hash_of(e.buffer.data()); }), hash_of(copy_.data()))
      << "the target's buffer differs from what the requests should have left";
}

}  // namespace hv::test
