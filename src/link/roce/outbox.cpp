#include "link/roce/outbox.hpp"

namespace hv::roce {
namespace {

// What one send with UDP_SEGMENT can take.
constexpr size_t kMaxBytes = 65535 - 48;
constexpr size_t kMaxSegments = 64;

}  // namespace

Outbox::Outbox(link::PostOffice& post, const Capture& capture)
    : post_(post), capture_(capture), buffer_(os::Mapping::zeroed(link::Letter::kLongestBody)) {
  if (!buffer_) refuse(errno, {Reason::kSystemCall, "mmap"});
}

bool Outbox::has_room(const Route& route, size_t size) const {
  return count_ > 0 && route == route_ && size <= segment_ && size_ == count_ * segment_ &&
         size_ + size <= kMaxBytes && count_ < kMaxSegments &&
         (!route.gate || route.gate->segments());
}

std::byte* Outbox::begin(const Route& route, const Packet& header, size_t payload) {
  pending_ = packet_size(header, payload);
  if (!has_room(route, pending_)) {
    send();
    route_ = route;
    segment_ = pending_;
  }
  return encode(header, payload, buffer_.data() + size_);
}

void Outbox::commit() {
  seal(route_.flow, count_++, {buffer_.data() + size_, pending_});
  size_ += pending_;
}

void Outbox::send() {
  if (count_ == 0) return;
  const Bytes bytes(buffer_.data(), std::exchange(size_, 0));
  count_ = 0;
  const Flow& flow = route_.flow;
  if (capture_) capture_.record({flow, bytes, segment_});
  lost_ |= route_.gate ? !route_.gate->send(flow.destination, route_.traffic_class, bytes, segment_)
                       : !post_.post(route_.block,
                                     {.kind = link::Letter::Kind::kPackets,
                                      .segment = static_cast<uint16_t>(segment_),
                                      .source_port = flow.source_port,
                                      .source = flow.source,
                                      .destination = flow.destination},
                                     bytes);
}

bool Outbox::flush() {
  send();
  return !std::exchange(lost_, false);
}

}  // namespace hv::roce
