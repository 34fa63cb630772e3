#include "queue/receive_queue.hpp"

namespace hv::queue {

ReceiveQueue::ReceiveQueue(os::Segment& segment, const Shape& shape)
    : shape_(shape),
      header_(segment, sizeof(ReceiveHeader)),
      descriptors_(segment, (shape.depth + 1) * Descriptor::stride(shape.max_sge)),
      list_(describe(segment.view())),
      shadows_(shape.depth + 2),
      spare_(static_cast<uint16_t>(shape.depth)) {
  for (uint16_t i = 0; i < spare_; ++i) {
    list_.at(i).next = shadows_[i].next = static_cast<uint16_t>(i + 1);
  }
  shadows_[anchor()].next = shadows_[anchor()].previous = anchor();
}

ReceiveList ReceiveQueue::describe(os::SegmentView segment) {
  ReceiveHeader& shared = *header_.as<ReceiveHeader>();
  shared.descriptors = descriptors_.offset();
  shared.depth = shape_.depth;
  shared.max_sge = shape_.max_sge;
  shared.pd = shape_.pd;
  shared.srq = shape_.srq;
  shared.exclusive = shape_.exclusive;
  return {segment, header_.offset()};
}

void ReceiveQueue::repost(const std::function<bool(Token, uint32_t)>& lost) {
  if (shape_.exclusive) return;  // Its one consumer is gone, and a flush takes what that left.
  Receive receive;
  const uint16_t newest = shadows_[anchor()].previous;
  for (uint16_t index = shadows_[anchor()].next; index != anchor();) {
    const uint16_t following = index == newest ? anchor() : shadows_[index].next;
    Descriptor& descriptor = list_.at(index);
    // Relaxed: whoever took it has finished.
    const uint64_t state = descriptor.state.load(std::memory_order_relaxed);
    if (!(state & Descriptor::kTaken)) break;  // They are taken in order.
    if (lost(Descriptor::token(state), Descriptor::qp_index(state))) {
      list_.peek(receive);  // Moves the cursor past it, if its taker did not.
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
