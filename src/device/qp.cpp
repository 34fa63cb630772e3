#include "device/qp.hpp"

#include "device/flush.hpp"
#include "device/qp_attributes.hpp"
#include "device/request_builder.hpp"

namespace hv::device {
namespace {

ibv_qp_cap grant(const Profile& profile, ibv_qp_init_attr_ex& init) {
  require_supported("comp_mask", init.comp_mask,
                    IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_XRCD | IBV_QP_INIT_ATTR_CREATE_FLAGS |
                        IBV_QP_INIT_ATTR_SEND_OPS_FLAGS);
  if (init.comp_mask & IBV_QP_INIT_ATTR_CREATE_FLAGS) {
    require_supported("create_flags", init.create_flags, 0);
  }
  if (init.qp_type == IBV_QPT_XRC_RECV || init.qp_type == kInletType) {
    if (!(init.comp_mask & IBV_QP_INIT_ATTR_XRCD) || !init.xrcd)
      refuse(EINVAL, {Reason::kBadValue, "a null xrcd"});
    return {};
  }
  if (opcodes_of(init.qp_type) == 0 || !(profile.qp_types >> init.qp_type & 1)) {
    refuse(EOPNOTSUPP, {Reason::kUnsupported, "qp_type", init.qp_type});
  }
  const bool receives = init.qp_type != IBV_QPT_XRC_SEND;
  if (!(init.comp_mask & IBV_QP_INIT_ATTR_PD) || !init.pd)
    refuse(EINVAL, {Reason::kBadValue, "a null pd"});
  if (!init.send_cq) refuse(EINVAL, {Reason::kBadValue, "a null send_cq"});
  if (receives && init.srq && static_cast<Srq*>(init.srq)->inlet)
    refuse(EINVAL, {Reason::kBadValue, "an XRC SRQ"});
  if (receives && !init.recv_cq) refuse(EINVAL, {Reason::kBadValue, "a null recv_cq"});

  ibv_qp_cap cap = init.cap;
  require_at_most("max_send_wr", cap.max_send_wr, profile.max_qp_wr);
  require_at_most("max_send_sge", cap.max_send_sge, profile.max_sge);
  require_at_most(
      "max_inline_data", cap.max_inline_data,
      init.qp_type == IBV_QPT_UD ? profile.max_inline_data_ud : profile.max_inline_data);
  if (!profile.awkward) cap.max_send_sge = std::max(cap.max_send_sge, 1U);
  if (init.srq || !receives) {
    cap.max_recv_wr = cap.max_recv_sge = 0;
  } else {
    grant_receives(profile, cap.max_recv_wr, cap.max_recv_sge);
  }
  return cap;
}

}  // namespace

// A QP's sends and receives may complete on different CQs.
class Qp::BothLocks {
 public:
  explicit BothLocks(const Qp& qp)
      : first_(std::min<Cq*>(qp.send_cq_, qp.recv_cq_, std::less())->lock) {
    Cq* second = std::max<Cq*>(qp.send_cq_, qp.recv_cq_, std::less());
    if (qp.send_cq_ != qp.recv_cq_) second_ = std::unique_lock(second->lock);
  }

 private:
  std::lock_guard<os::SpinLock> first_;
  std::unique_lock<os::SpinLock> second_;
};

Qp::Qp(Context& opened, ibv_qp_init_attr_ex& init)
    : QpHandle{},
      Object(opened),
      type_(init.qp_type),
      cap_(grant(device().profile, init)),
      opcodes_(opcodes_of(type_) & ~(device().profile.atomics ? 0 : kAtomics)),
      signal_all_(init.sq_sig_all != 0),
      own_cq_(type_ == IBV_QPT_XRC_RECV
                  ? std::make_unique<Cq>(opened, ibv_cq_init_attr_ex{.cqe = 1})
                  : nullptr),
      xrcd_(opened, own_cq_ || type_ == kInletType ? static_cast<Xrcd*>(init.xrcd) : nullptr),
      pd_(opened, own_cq_ ? nullptr : static_cast<Pd*>(init.pd)),
      send_cq_(opened, own_cq_ ? own_cq_.get() : &Cq::of(init.send_cq)),
      recv_cq_(opened, is_xrc(type_) ? send_cq_ : &Cq::of(init.recv_cq)),
      srq_(opened, is_xrc(type_) ? nullptr : static_cast<Srq*>(init.srq)),
      index_(device().qp_indexes),
      qpn_(device().link().block() << kQpIndexBits | index_),
      pd_number_(pd_ ? pd_->handle : 0),
      record_(device().shared.qps[index_]),
      sends_(cap_, type_ == IBV_QPT_UD, record_.sends, pd_ ? pd_->allocator() : queue::allocate),
      listing_(device().qps, qpn_, this) {
  if (!srq_) {
    receives_.emplace(device().segment,
                      queue::ReceiveQueue::Shape{.depth = cap_.max_recv_wr,
                                                 .max_sge = cap_.max_recv_sge,
                                                 .pd = pd_number_,
                                                 .exclusive = type_ != IBV_QPT_UD});
  }
  if (init.comp_mask & IBV_QP_INIT_ATTR_SEND_OPS_FLAGS) {
    builder_ = std::make_unique<RequestBuilder>(*this, init.send_ops_flags);
  }
  ex.qp_base = {.context = opened.handle(),
                .qp_context = init.qp_context,
                .pd = pd_,
                .send_cq = own_cq_ ? nullptr : init.send_cq,
                .recv_cq = is_xrc(type_) ? nullptr : init.recv_cq,
                .srq = srq_,
                .handle = qpn_,
                .qp_num = qpn_,
                .state = IBV_QPS_RESET,
                .qp_type = type_};
  init.cap = attr_.cap = cap_;
  for (const auto& observer : device().observers) observers.add(observer->observe(*this));
  statistics().reset();
  statistics().send_depth = cap_.max_send_wr;
  auto& used = device().shared.identity.qps_used;
  used = std::max<uint32_t>(used, index_ + 1);

  const BothLocks locks(*this);
  record_.type = type_;
  record_.pd = pd_number_;
  record_.receives = srq_ ? srq_->receives.offset() : receives_->offset();
  follow_cq(*recv_cq_);
  device().qp_entry(qpn_).qp = this;
  device().qp_entry(qpn_).recv_cq = recv_cq_;
  record_.xrc_domain = xrcd_ ? xrcd_->identity() : 0;
  // Publishes the above to QpRecord::load_state().
  if (type_ == kInletType) record_.state.store(IBV_QPS_RTR, std::memory_order_release);
}

Qp::~Qp() {
  const BothLocks locks(*this);
  device().qp_entry(qpn_).recv_cq = nullptr;
  record_.type = 0;
}

void Qp::retire() {
  const std::lock_guard one_at_a_time(modifying_);
  retired_ = true;
  revoke(IBV_QPS_RESET);
}

void Qp::follow_cq(const Cq& cq) {
  // Pairs with QpRecord::load_cq(): a requester finds the new ring, or a resize waits for it.
  if (&cq == recv_cq_) record_.cq.store(cq.ring_offset(), std::memory_order_seq_cst);
}

void Qp::raise(ibv_event_type event) {
  if (type_ != kInletType) {
    for (Qp* handle : handles)
      owner().events.push(handle->async_events, {{.qp = handle->base()}, event});
  } else if (event == IBV_EVENT_QP_FATAL) {
    owner().events.push(srq_->async_events, {{.srq = srq_}, IBV_EVENT_SRQ_ERR});
  }
}

void Qp::query(ibv_qp_attr& attr, ibv_qp_init_attr& init) {
  const std::lock_guard held(send_lock());
  attr = attr_;
  base()->state = attr.qp_state = attr.cur_qp_state = record_.load_state();
  attr.sq_draining = attr.qp_state == IBV_QPS_SQD && path_->has_begun();
  if (type_ != IBV_QPT_UD && attr.qp_state != IBV_QPS_RESET) attr.rq_psn = record_.expected_psn;
  init = {base()->qp_context, base()->send_cq, base()->recv_cq, base()->srq, cap_, type_,
          signal_all_};
}

void Qp::modify(const ibv_qp_attr& wanted, uint32_t mask) {
  const std::lock_guard one_at_a_time(modifying_);
  if (retired_) refuse(EINVAL, {Reason::kWrongState, "a QP that is being destroyed"});
  std::unique_lock held(send_lock());
  ibv_qp_attr now = attr_;
  held.unlock();
  now.qp_state = record_.load_state();
  const ibv_qp_attr next = modified(device().profile, now, type_, wanted, mask);

  if (next.qp_state == IBV_QPS_RESET || next.qp_state == IBV_QPS_ERR) {
    revoke(next.qp_state);
  } else {
    const bool connects = type_ != IBV_QPT_UD && (mask & IBV_QP_AV);
    const os::Address peer =
        connects ? device().port.resolve(next.ah_attr).destination : os::Address();
    if (connects && now.qp_state == IBV_QPS_SQD &&
        peer != device().port.resolve(now.ah_attr).destination) {
      refuse(EOPNOTSUPP, {Reason::kUnsupported, "another dgid for a connected QP"});
    }
    if (connects && !device().link().uses_wire(peer)) device().link().introduce(next.dest_qp_num);
    // So that a first datagram to this process's own QPs completes at once too.
    if (type_ == IBV_QPT_UD && next.qp_state == IBV_QPS_RTR) device().link().introduce(qpn_);
    change_state(now.qp_state, next, mask);
    if (next.qp_state == IBV_QPS_RTR) device().link().await_ports();
  }
  observers.tell(&QpObserver::modified, now.qp_state, next);
  held.lock();
  base()->state = next.qp_state;
  if (next.qp_state != now.qp_state) {
    drain_wanted_ = (mask & IBV_QP_EN_SQD_ASYNC_NOTIFY) && wanted.en_sqd_async_notify;
  }
  note_drained();
}

void Qp::change_state(ibv_qp_state from, const ibv_qp_attr& next, uint32_t mask) {
  const std::lock_guard control(device().control);
  std::unique_ptr<Path> path;
  if (next.qp_state == IBV_QPS_RTR) path = device().link().open_path(*this, next);

  const BothLocks locks(*this);
  if (path) path_ = std::move(path);
  const uint32_t sq_psn = mask & IBV_QP_SQ_PSN ? next.sq_psn : attr_.sq_psn;  // Sends move it on.
  attr_ = next;
  attr_.sq_psn = sq_psn;
  record_.access = next.qp_access_flags;
  record_.qkey = next.qkey;
  record_.dest_qpn = next.dest_qp_num;
  record_.mtu = packet_mtu(type_, next);
  record_.min_rnr_timer = next.min_rnr_timer;
  record_.max_dest_rd_atomic = next.max_dest_rd_atomic;
  if (mask & IBV_QP_RQ_PSN) record_.expected_psn = next.rq_psn;
  // Publishes the above to QpRecord::load_state(). If the QP has just failed, it stays so.
  uint32_t expected = from;
  record_.state.compare_exchange_strong(expected, next.qp_state);
  device().shared.advance_epoch();

  ring_doorbell(false);
  if (next.qp_state == IBV_QPS_RTR) device().link().wake_requesters();
}

void Qp::revoke(ibv_qp_state state) {
  std::unique_lock control(device().control);
  {
    const BothLocks locks(*this);
    // Pairs with QpRecord::load_state(): a requester sees this, or we see its visit.
    record_.state.store(state, std::memory_order_seq_cst);
    if (state == IBV_QPS_RESET) {
      sends_.clear();
      send_cq_->purge(*this);  // Polling these now would retire requests that are gone.
    }
    ring_doorbell(false);
  }
  {
    const Unlocked meanwhile(control);
    device().link().await_visitors(Revoked::qp(qpn_));
  }

  std::unique_ptr<Path> old_path;  // It goes after the locks.
  const BothLocks locks(*this);
  if (state == IBV_QPS_ERR) return settle_error();
  recv_cq_->purge(*this);
  if (srq_) {
    srq_->repost([&](queue::Token, uint32_t index) { return index == index_; });
  } else {
    receives_->withdraw([&](uint16_t index, uint64_t) { receives_->release(index); });
  }
  sends_.clear();
  observers.tell(&QpObserver::emptied, retired_);
  statistics().link = QpStatistics::Link::kNone;
  old_path = std::move(path_);
  attr_ = {.cap = cap_};
  flushing_ = established_raised_ = false;
  settle_delay_ = {};
  record_.established = 0;
  record_.event = 0;
}

void Qp::settle_error() {
  if (std::exchange(flushing_, true)) return;
  if (const uint8_t event = record_.event; event != 0 && event <= IBV_EVENT_QP_ACCESS_ERR + 1) {
    raise(static_cast<ibv_event_type>(event - 1));
  }
  recv_cq_->absorb();  // What has arrived goes before the flushes.
  ring_doorbell(false);
  while (recv_cq_->hidden() > 0) recv_cq_->reveal(0);  // The last-WQE event must follow them.
  if (srq_) return raise(IBV_EVENT_QP_LAST_WQE_REACHED);
  flush_receives();
}

[[gnu::noinline]] void Qp::flush_receives() {
  receives_->withdraw([&](uint16_t index, uint64_t wr_id) {
    const queue::Cqe cqe{.qp_index = index_of(qpn_),
                         .wqe = index,
                         .status = IBV_WC_WR_FLUSH_ERR,
                         .opcode = IBV_WC_RECV};
    if (!recv_cq_->complete({.wr_id = wr_id, .receive = true, .cqe = cqe})) {
      receives_->release(index);
    }
  });
}

void Qp::serve_flush() {
  // Acquire and release pair with those in Delivery::flush().
  const uint32_t asked = record_.flushes_asked.load(std::memory_order_acquire);
  if (asked == record_.flushes_made.load(std::memory_order_relaxed)) return;
  const Flush flush{record_.flush_key, record_.flush_address, record_.flush_length,
                    newer::kFlushPersistent, record_.flush_level};
  // The control mutex keeps the region as a visit would.
  os::Range bytes;
  const bool allowed = !flush.resolve(device().shared, pd_number_, bytes).fault;
  record_.flush_error = allowed ? static_cast<int32_t>(make_durable(bytes).fault.seen) : EFAULT;
  record_.flushes_made.store(asked, std::memory_order_release);
  device().link().wake_requesters();
}

void Qp::attend() {
  const ibv_qp_state state = record_.load_state();
  if (state == IBV_QPS_RESET) return;
  if (record_.established && !std::exchange(established_raised_, true)) raise(IBV_EVENT_COMM_EST);
  if (QpRecord::can_receive(state)) serve_flush();
  if (state != IBV_QPS_ERR || flushing_) return;

  // This thread serves everybody, so it cannot wait for a requester that may be stopped.
  using std::chrono::microseconds;
  if (!device().link().await_visitors(Revoked::qp(qpn_), os::Clock::now() + microseconds(20))) {
    settle_delay_ =
        std::clamp<os::Duration>(2 * settle_delay_, microseconds(50), microseconds(250'000));
    return device().later({Notice::Kind::kQp, qpn_}, settle_delay_);
  }
  const BothLocks locks(*this);
  settle_error();
}

void Qp::lose(const Cq& overrun) {
  if (&overrun == send_cq_ || &overrun == recv_cq_) fail(IBV_EVENT_QP_FATAL);
}

void Qp::fail(std::optional<ibv_event_type> event) {
  record_.fail(event);
  attend();
}

void Qp::forget(queue::Token token) {
  const BothLocks locks(*this);
  if (path_) path_->drop_dead_peer();
  if (receives_) receives_->repost([&](queue::Token taker, uint32_t) { return taker == token; });
}

}  // namespace hv::device
