#include "transport/roce/tx_batch.hpp"

namespace hv::roce {
namespace {

// What one send with UDP_SEGMENT can take.
constexpr size_t kMaxBytes = 65535 - 48;
constexpr size_t kMaxSegments = 64;
constexpr size_t kAckSize = kBthSize + kAethSize + kIcrcSize;
// Payloads mostly start a page. A copy to just past the same offset in another page runs at a
// quarter of the speed, as the processor takes its loads for those of the stores before them.
constexpr size_t kSkew = 2048;
constexpr size_t kTxBatches = 4;

}  // namespace

transport::IpcMessage message_for(transport::IpcMessage::Kind kind, const Flow& flow,
                                  size_t segment) {
  return {.kind = kind,
          .segment = static_cast<uint16_t>(segment),
          .source_port = flow.source_port,
          .traffic_class = flow.traffic_class,
          .source = flow.source,
          .destination = flow.destination};
}

Flow flow_of(const transport::IpcMessage& ipc) {
  return {ipc.source, ipc.destination, ipc.source_port, static_cast<uint8_t>(ipc.traffic_class)};
}

TxBatch::TxBatch(transport::IpcSender& post, const Capture& capture, verbs::Devices& devices)
    : post_(post),
      capture_(capture),
      devices_(devices),
      buffer_(os::Mapping::zeroed(kSkew + transport::IpcMessage::kLongestBody)),
      start_(buffer_.data() + kSkew) {}

bool TxBatch::has_room(const Route& route, size_t size) const {
  return count_ > 0 && route == route_ && size <= segment_ && size_ == count_ * segment_ &&
         size_ + size <= kMaxBytes && count_ < kMaxSegments &&
         (!route.socket || route.socket->segments());
}

std::byte* TxBatch::begin(const Route& route, const Packet& header, size_t payload) {
  const size_t size = packet_size(header, payload);
  if (!has_room(route, size)) {
    if (count_ > 0) send();
    route_ = route;
    segment_ = size;
  }
  pending_ = size;
  return encode(header, payload, start_ + size_);
}

void TxBatch::commit() {
  seal(route_.flow, count_++, {start_ + size_, pending_});
  size_ += pending_;
}

void TxBatch::send() {
  if (ack_) {
    const auto [route, ack] = *std::exchange(ack_, std::nullopt);
    std::array<std::byte, kAckSize> alone;
    if (has_room(route, alone.size())) {
      add(route, ack);
    } else {
      encode(ack, 0, alone.data());
      seal(route.flow, 0, alone);
      transmit(route, alone, alone.size());
    }
  }
  if (std::exchange(count_, 0) > 0) {
    transmit(route_, {start_, std::exchange(size_, 0)}, segment_);
  }
}

void TxBatch::transmit(const Route& route, Bytes bytes, size_t segment) {
  if (devices_.is_down_at(route.flow.source)) return;
  const Flow& flow = route.flow;
  if (capture_) capture_.record({flow, bytes, segment});
  lost_ |=
      route.socket
          ? !route.socket->send(flow.destination, flow.traffic_class, bytes, segment)
          : !post_.post(route.block,
                        message_for(transport::IpcMessage::Kind::kPackets, flow, segment), bytes);
}

void TxBatch::flush() {
  send();
  lost_ = false;
}

TxPool::TxPool(transport::IpcSender& post, const Capture& capture, verbs::Devices& devices) {
  for (size_t i = 0; i < kTxBatches; ++i) slots_.emplace_back(post, capture, devices);
}

TxPool::Lease::Lease(TxPool& pool) {
  for (os::Backoff backoff;; backoff.pause()) {
    for (Slot& slot : pool.slots_) {
      if (!slot.lock.try_lock()) continue;
      slot_ = &slot;
      return;
    }
  }
}

TxPool::Lease::~Lease() {
  slot_->batch.flush();
  slot_->lock.unlock();
}

}  // namespace hv::roce
