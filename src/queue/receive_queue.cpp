#include "queue/receive_queue.hpp"

namespace hv::queue {

ReceiveQueue::ReceiveQueue(os::Segment& segment, const Shape& shape)
    : shape_(shape),
      header_(segment, sizeof(ReceiveHeader)),
      descriptors_(segment, (shape.depth + 1) * ReceiveWqe::stride(shape.max_sge)),
      list_(describe(segment.view())),
      shadows_(shape.depth + 2),
      spare_(static_cast<uint16_t>(shape.depth)),
      anchor_(static_cast<uint16_t>(shape.depth + 1)) {
  for (uint16_t i = 0; i < spare_; ++i) {
    list_->at(i).next = shadows_[i].link = shadows_[i].next = static_cast<uint16_t>(i + 1);
  }
  shadows_[anchor()].next = shadows_[anchor()].previous = anchor();
}

ReceiveList ReceiveQueue::describe(os::SegmentView segment) {
  shared_.descriptors = descriptors_.offset();
  shared_.depth = shape_.depth;
  shared_.max_sge = shape_.max_sge;
  shared_.pd = shape_.pd;
  shared_.srq = shape_.srq;
  shared_.exclusive = shape_.exclusive;
  return {segment, header_.offset()};
}

void ReceiveQueue::grow(os::Segment& segment, uint32_t descriptors) {
  const size_t stride = ReceiveWqe::stride(shape_.max_sge);
  os::Segment::Block larger(segment, descriptors * stride);
  shadows_.resize(descriptors + 1);
  std::copy_n(descriptors_.as<std::byte>(), anchor_ * stride, larger.as<std::byte>());
  descriptors_ = std::move(larger);
  list_.emplace(describe(segment.view()));

  const Shadow& old = shadows_[anchor_];
  const auto last = static_cast<uint16_t>(descriptors);
  const uint16_t oldest = old.next;
  shadows_[old.previous].next = last;
  shadows_[oldest].previous = last;
  shadows_[last] = std::exchange(shadows_[anchor_], {});
  anchor_ = last;
}

void ReceiveQueue::resize(os::Segment& segment, uint32_t depth) {
  uint32_t used = shape_.depth;
  for (uint16_t index = free_; index != spare_; index = shadows_[index].next) --used;
  if (used > depth) refuse(EINVAL, {Reason::kBadValue, "max_wr", depth, used});
  if (depth >= anchor_) grow(segment, depth + 1);
  header().depth = shape_.depth = depth;

  // The first free descriptor stays, since the newest posted one links to it. The rest follow anew.
  spare_ = free_;
  for (uint16_t index = 0; index < anchor_; ++index) {
    if (index != free_ && shadows_[index].state == Shadow::State::kFree && used++ < depth)
      release(index);
  }
}

void ReceiveQueue::repost(const std::function<bool(Token, uint32_t)>& lost) {
  if (shape_.exclusive) return;  // Its one consumer is gone, and a flush takes what that left.
  Receive receive;
  const uint16_t newest = shadows_[anchor()].previous;
  for (uint16_t index = shadows_[anchor()].next; index != anchor();) {
    const uint16_t following = index == newest ? anchor() : shadows_[index].next;
    ReceiveWqe& descriptor = list_->at(index);
    // Relaxed: whoever took it has finished.
    const uint64_t state = descriptor.state.load(std::memory_order_relaxed);
    if (!(state & ReceiveWqe::kTaken)) break;  // They are taken in order.
    if (lost(ReceiveWqe::token(state), ReceiveWqe::qp_tag(state))) {
      list_->peek(receive);  // Moves the cursor past it, if its taker did not.
      const uint16_t mark = recall(index, receive);
      const uint64_t wr_id = complete(index)->wr_id;
      release(index);
      post({.wr_id = wr_id,
            .sg_list = receive.sges.data(),
            .num_sge = static_cast<int>(receive.num_sge)},
           mark);
    }
    index = following;
  }
}

}  // namespace hv::queue
