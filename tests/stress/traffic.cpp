// A worker's requests, and the checks of their completions.
#include <cstring>
#include <utility>

#include "stress/worker.hpp"

namespace hv::test {
namespace {

// The rest of a message is the pattern that this names.
struct Header {
  uint32_t sender;
  uint32_t epoch;
  uint32_t number;
  uint32_t length;

  [[nodiscard]] uint32_t pattern() const { return (number * 7 + epoch * 131 + sender) | 1; }
};

// A wr_id is one of these, above the index of a receive buffer or an operation.
enum Kind : uint64_t { kReceive, kSend, kSendThen, kWriteThen, kReadBack, kAdd };
constexpr uint64_t id_of(Kind kind, uint64_t index) { return kind << 32 | index; }

}  // namespace

void Worker::receive_into(uint64_t index) {
  const ibv_sge sge{address_of(recv_area_.data()) + index * kLongest, kLongest,
                    recv_area_region_->lkey};
  require_zero(endpoint_.try_receive({.id = id_of(kReceive, index)}, {sge}), "ibv_post_srq_recv");
}

bool Worker::post(uint32_t peer, Dice& dice) {
  Connection& connection = connections_[peer];
  const std::unique_lock lock(connection.posting, std::try_to_lock);
  const uint32_t slot = dice() % kOperations;
  Operation& operation = connection.operations[slot];
  if (!lock || !desk().ends[peer].sending || operation.busy) return false;

  Board::Desk& theirs = board_.desks[peer];
  const uint32_t index = peer * kOperations + slot;
  const auto choice = dice() % 8;
  const uint32_t most = choice < 5 ? theirs.longest_message.load() : kLongest;
  const size_t range = std::min<size_t>(dice() % 2 ? 64 : kLongest, most - sizeof(Header));
  const Header header{self_, connection.epoch, ++connection.messages,
                      static_cast<uint32_t>(sizeof(Header) + dice() % (range + 1))};
  Request request{.length = header.length, .offset = uint64_t{2} * index * kLongest, .qp = peer};
  const Bytes bytes = endpoint_.buffer.part(request.offset, request.length);
  operation.epoch = header.epoch;
  operation.length = header.length;
  operation.pattern = header.pattern();
  operation.busy = true;

  if (choice < 5) {
    std::memcpy(bytes.data(), &header, sizeof header);
    fill(bytes.subspan(sizeof header), header.pattern());
    request.id = id_of(kSend, index);
    if (request.length <= kInlineBytes && dice() % 2) request.flags |= IBV_SEND_INLINE;
    if (choice == 0) {
      // A read of receive buffers has the payloads placed first, by us if the peer is stopped.
      request.id = id_of(kSendThen, index);
      request.flags &= ~IBV_SEND_SIGNALED;
      endpoint_.post(request);
      request = {.op = IBV_WR_RDMA_READ,
                 .id = id_of(kSend, index),
                 .length = kLongest,
                 .offset = request.offset + kLongest,
                 .remote_offset = dice() % (kReceives - 1) * kLongest + 8,
                 .rkey = theirs.recv_area_key,
                 .qp = peer};
    }
  } else if (choice < 7) {
    // Each operation has a part of the window to itself, so it must read back what it wrote.
    fill(bytes, header.pattern());
    request.remote_offset = uint64_t{self_ * kOperations + slot} * kLongest;
    request.rkey = theirs.window_key;
    Request write = request;
    write.op = IBV_WR_RDMA_WRITE;
    write.id = id_of(kWriteThen, index);
    write.flags = 0;
    endpoint_.post(write);
    request.op = IBV_WR_RDMA_READ;
    request.id = id_of(kReadBack, index);
    request.offset += kLongest;
  } else {
    request.op = IBV_WR_ATOMIC_FETCH_AND_ADD;
    request.id = id_of(kAdd, index);
    request.length = sizeof(uint64_t);
    request.compare_add = 1;
    request.rkey = theirs.counter_key;
    ++theirs.adds_posted;
  }
  endpoint_.post(request);
  return true;
}

int Worker::poll(Latest& latest) {
  std::array<ibv_wc, 4> wcs{};
  const int count = ibv_poll_cq(endpoint_.cq, wcs.size(), wcs.data());
  require(count >= 0, "ibv_poll_cq");
  for (const ibv_wc& wc : std::span(wcs).first(count)) {
    const uint64_t kind = wc.wr_id >> 32;
    const bool expected = wc.status == IBV_WC_SUCCESS || wc.status == IBV_WC_WR_FLUSH_ERR ||
                          (wc.status == IBV_WC_RETRY_EXC_ERR && kind != kReceive) ||
                          (wc.status == IBV_WC_REM_ACCESS_ERR && kind >= kWriteThen && kind < kAdd);
    if (!expected) {
      fail(std::string(ibv_wc_status_str(wc.status)) + " for a request of kind " +
           std::to_string(kind) + ", with reason " + std::to_string(wc.vendor_err));
    }
    if (kind == kReceive) {
      if (wc.status == IBV_WC_SUCCESS) check_message(wc, latest);
      receive_into(wc.wr_id);
    } else if (kind != kWriteThen && kind != kSendThen) {
      check_operation(wc, latest);
    }
  }
  return count;
}

void Worker::check_message(const ibv_wc& wc, Latest& latest) {
  const Bytes bytes = recv_area_.part(wc.wr_id * kLongest, wc.byte_len);
  Header header{};
  std::memcpy(&header, bytes.data(), sizeof header);
  if (header.length != wc.byte_len || header.sender >= kWorkers ||
      !holds(bytes.subspan(sizeof header), header.pattern())) {
    fail("a message of " + std::to_string(wc.byte_len) + " bytes has wrong data");
  }
  const Latest::Place place{header.epoch, header.number};
  if (std::exchange(latest.message[header.sender], place) >= place)
    fail("a message came twice, or out of order");
  std::memset(bytes.data(), 0, sizeof header);  // So that it cannot pass for the next.
  used_receives_ |= 1U << wc.wr_id;
}

void Worker::check_operation(const ibv_wc& wc, Latest& latest) {
  const auto index = static_cast<uint32_t>(wc.wr_id);
  const uint32_t peer = index / kOperations;
  Operation& operation = connections_.at(peer).operations[index % kOperations];
  if (!operation.busy) fail("a request completed twice");
  const Bytes bytes = endpoint_.buffer.part(uint64_t{2} * index * kLongest, size_t{2} * kLongest);
  if (wc.status != IBV_WC_SUCCESS) {
    uint32_t broken = operation.epoch;
    board_.epoch(self_, peer).compare_exchange_strong(broken, broken + 1);
  } else if (wc.wr_id == id_of(kReadBack, index)) {
    if (!holds(bytes.subspan(kLongest, operation.length), operation.pattern))
      fail("a read of " + std::to_string(operation.length) + " bytes differs from the write");
  } else if (wc.wr_id == id_of(kAdd, index)) {
    Latest::Place place{operation.epoch, 0};
    std::memcpy(&place.second, bytes.data(), sizeof place.second);
    if (std::exchange(latest.sum[peer], place) >= place) fail("a counter did not grow");
    ++board_.desks[peer].adds_completed;
  }
  desk().ends[peer].successes += wc.status == IBV_WC_SUCCESS;
  operation.busy = false;
}

// Nobody depends on these events, but they make peers signal the channel.
void Worker::take_channel_event() {
  ibv_cq* cq = nullptr;
  void* context = nullptr;
  if (readable(endpoint_.channel->fd, {})) {
    require_zero(ibv_get_cq_event(endpoint_.channel, &cq, &context), "ibv_get_cq_event");
    ibv_ack_cq_events(cq, 1);
  }
  require_zero(ibv_req_notify_cq(endpoint_.cq, 0), "ibv_req_notify_cq");
}

}  // namespace hv::test
