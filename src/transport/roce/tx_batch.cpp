#include "transport/roce/tx_batch.hpp"

namespace hv::roce {
namespace {

// The limits of one send with UDP_SEGMENT.
constexpr size_t kMaxBytes = 65535 - 48;
constexpr size_t kMaxSegments = 64;
constexpr size_t kAckSize = kBthSize + kAethSize + kIcrcSize;
// Payloads mostly start at a page boundary, so the batch starts in mid-page. A copy to just past
// the same offset in another page runs at a quarter of the speed, because the processor takes its
// loads to depend on the stores before them (4K aliasing).
constexpr size_t kSkew = 2048;
constexpr size_t kTxBatches = 4;

}  // namespace

TxBatch::TxBatch(Shaper& shaper)
    : shaper_(shaper),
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
  // Each ICRC covers its packet's place in the batch, so no packet can be taken out later.
  if (shaper_.loses_packet(route_.flow)) [[unlikely]]
    return;
  seal(route_.flow, count_++, {start_ + size_, pending_});
  size_ += pending_;
}

void TxBatch::send() {
  if (ack_) {
    const auto [route, ack] = *std::exchange(ack_, std::nullopt);
    std::array<std::byte, kAckSize> alone;
    if (has_room(route, alone.size())) {
      add(route, ack);
    } else if (!shaper_.loses_packet(route.flow)) {
      encode(ack, 0, alone.data());
      seal(route.flow, 0, alone);
      lost_ |= !shaper_.send(route, alone, alone.size());
    }
  }
  if (std::exchange(count_, 0) > 0) {
    lost_ |= !shaper_.send(route_, {start_, std::exchange(size_, 0)}, segment_);
  }
}

void TxBatch::flush() {
  send();
  lost_ = false;
}

TxPool::TxPool(Shaper& shaper) {
  for (size_t i = 0; i < kTxBatches; ++i) slots_.emplace_back(shaper);
}

TxPool::Lease::Lease(TxPool& pool) {
  for (os::Backoff backoff;; backoff.pause()) {
    for (PoolEntry& slot : pool.slots_) {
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
