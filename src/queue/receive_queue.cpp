#include "queue/receive_queue.hpp"

#include <algorithm>

namespace hv::queue {

ReceiveQueue::ReceiveQueue(os::Segment& segment, const Shape& shape)
    : shape_(shape),
      header_(segment, sizeof(ReceiveHeader)),
      wqes_(segment, (shape.depth + 1) * ReceiveWqe::stride(shape.max_sge)),
      list_(describe(segment.view())),
      posted_wrs_(shape.depth + 1),
      spare_(static_cast<uint16_t>(shape.depth)),
      count_(static_cast<uint16_t>(shape.depth + 1)) {
  for (uint16_t i = 0; i < spare_; ++i)
    list_->at(i).next = posted_wrs_[i].link = static_cast<uint16_t>(i + 1);
  upcoming_ = &list_->at(free_);
}

ReceiveList ReceiveQueue::describe(os::SegmentView segment) {
  shared_.wqes = wqes_.offset();
  shared_.depth = shape_.depth;
  shared_.max_sge = shape_.max_sge;
  shared_.pd = shape_.pd;
  shared_.srq = shape_.srq;
  shared_.exclusive = shape_.exclusive;
  return {segment, header_.offset()};
}

void ReceiveQueue::grow(os::Segment& segment, uint32_t count) {
  const size_t stride = ReceiveWqe::stride(shape_.max_sge);
  os::Segment::Block larger(segment, count * stride);
  posted_wrs_.resize(count);
  std::copy_n(wqes_.as<std::byte>(), count_ * stride, larger.as<std::byte>());
  wqes_ = std::move(larger);
  list_.emplace(describe(segment.view()));
  upcoming_ = &list_->at(free_);
  count_ = static_cast<uint16_t>(count);
}

void ReceiveQueue::resize(os::Segment& segment, uint32_t depth) {
  uint32_t used = shape_.depth;
  for (uint16_t index = free_; index != spare_; index = posted_wrs_[index].link) --used;
  if (used > depth) refuse(EINVAL, {Reason::kBelowLimit, "max_wr", depth, used});
  if (depth >= count_) grow(segment, depth + 1);
  header().depth = shape_.depth = depth;

  // The first free WQE keeps its place, since the newest posted WQE links to it. The other free
  // WQEs are linked behind it again.
  spare_ = free_;
  for (uint16_t index = 0; index < count_; ++index) {
    if (index != free_ && posted_wrs_[index].state == PostedWr::State::kFree && used++ < depth)
      release(index);
  }
}

bool ReceiveQueue::any_in_use() const {
  Receive receive;
  list_->peek(receive);  // Moves the cursor past a WQE whose taker has died.
  return receive.ticket() != completed_;
}

std::vector<uint16_t> ReceiveQueue::search(const std::function<bool(uint64_t)>& wanted) {
  std::vector<std::pair<uint64_t, uint16_t>> by_age;
  for (uint16_t index = 0; index < count_; ++index) {
    if (!find(index)) continue;
    // Relaxed: only the ticket and the taker are used.
    const uint64_t state = list_->at(index).state.load(std::memory_order_relaxed);
    if (wanted(state)) by_age.emplace_back(state - ReceiveWqe::posted(next_ticket_), index);
  }
  std::ranges::sort(by_age);
  std::vector<uint16_t> found(by_age.size());
  std::ranges::transform(by_age, found.begin(), [](const auto& entry) { return entry.second; });
  return found;
}

void ReceiveQueue::withdraw(const std::function<void(uint16_t, uint64_t)>& withdrawn) {
  const auto take = [&](uint16_t index) {
    complete(posted_wrs_[index]);
    withdrawn(index, posted_wrs_[index].wr_id);
  };
  if (!any_in_use()) {
    // Relaxed, here and below: no consumer is at work, and the QP's next change of state publishes
    // the cursor.
    uint16_t index = Cursor{header().cursor.load(std::memory_order_relaxed)}.index();
    while (find(index)) take(std::exchange(index, posted_wrs_[index].link));
  }
  if (completed_ != next_ticket_)
    std::ranges::for_each(search([](uint64_t) { return true; }), take);
  header().cursor.store(next_ticket_ << 16 | free_, std::memory_order_relaxed);
}

void ReceiveQueue::repost(const std::function<bool(Token, uint32_t)>& lost) {
  // An exclusive queue has lost its only consumer, so its QP will fail, and the flush completes
  // what was taken.
  if (shape_.exclusive || !any_in_use()) return;
  const auto is_lost = [&](uint64_t state) {
    return (state & ReceiveWqe::kTaken) &&
           lost(ReceiveWqe::token(state), ReceiveWqe::qp_tag(state));
  };
  for (const uint16_t index : search(is_lost)) {
    Receive receive;
    list_->peek(receive);  // As in any_in_use().
    const uint16_t mark = recall(index, receive);
    const uint64_t wr_id = posted_wrs_[index].wr_id;
    complete(posted_wrs_[index]);
    release(index);
    post(wr_id, std::span(receive.sges).first(receive.num_sge)).mark = mark;
  }
}

}  // namespace hv::queue
