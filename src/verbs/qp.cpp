#include "verbs/qp.hpp"

#include "verbs/qp_attributes.hpp"
#include "verbs/request_builder.hpp"

namespace hv::verbs {
namespace {

ibv_qp_cap checked_caps(const Profile& profile, ibv_qp_init_attr_ex& init) {
  require_supported("comp_mask", init.comp_mask,
                    IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_XRCD | IBV_QP_INIT_ATTR_CREATE_FLAGS |
                        IBV_QP_INIT_ATTR_SEND_OPS_FLAGS);
  if (init.comp_mask & IBV_QP_INIT_ATTR_CREATE_FLAGS) {
    require_supported("create_flags", init.create_flags, 0);
  }
  if (init.qp_type == IBV_QPT_XRC_RECV || init.qp_type == kXrcSrqType) {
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
  if (receives && init.srq && known<Srq>(init.srq).xrc_context)
    refuse(EINVAL, {Reason::kBadValue, "an XRC SRQ"});
  if (receives && !init.recv_cq) refuse(EINVAL, {Reason::kBadValue, "a null recv_cq"});

  ibv_qp_cap cap = init.cap;
  require_at_most("max_send_wr", cap.max_send_wr, profile.max_qp_wr);
  cap.max_send_sge = granted_sges(profile, "max_send_sge", cap.max_send_sge);
  require_at_most(
      "max_inline_data", cap.max_inline_data,
      init.qp_type == IBV_QPT_UD ? profile.max_inline_data_ud : profile.max_inline_data);
  if (init.srq || !receives) {
    cap.max_recv_wr = cap.max_recv_sge = 0;
  } else {
    require_at_most("max_recv_wr", cap.max_recv_wr, profile.max_qp_wr);
    cap.max_recv_sge = granted_sges(profile, "max_recv_sge", cap.max_recv_sge);
  }
  return cap;
}

}  // namespace

// Takes the send lock and the locks of both CQs. Its holder sends no packet, since a thread that
// holds a TX batch of the wire may be waiting for one of those CQs.
class Qp::AllLocks {
 public:
  explicit AllLocks(Qp& qp) : qp_(qp) {
    if (&qp.sq.lock() == &qp.sq.own_lock) sends_ = std::unique_lock(qp.sq.own_lock);
    const auto [first, second] = std::minmax<Cq*>({qp.send_cq_, qp.recv_cq_}, std::less());
    first_ = std::unique_lock(first->lock);
    if (second != first) second_ = std::unique_lock(second->lock);
    qp.sq.has_cq_lock = true;
  }
  ~AllLocks() { qp_.sq.has_cq_lock = !sends_; }
  AllLocks(const AllLocks&) = delete;
  AllLocks& operator=(const AllLocks&) = delete;

 private:
  Qp& qp_;
  std::unique_lock<os::QueueLock> sends_;
  std::unique_lock<os::QueueLock> first_;
  std::unique_lock<os::QueueLock> second_;
};

Qp::Qp(Context& opened, ibv_qp_init_attr_ex& init)
    : QpHandle{},
      Object(opened, kKind),
      type_(init.qp_type),
      cap_(checked_caps(driver().profile, init)),
      own_cq_(type_ == IBV_QPT_XRC_RECV
                  ? std::make_unique<Cq>(opened, ibv_cq_init_attr_ex{.cqe = 1})
                  : nullptr),
      xrcd_(*this, own_cq_ || type_ == kXrcSrqType ? &known<Xrcd>(init.xrcd) : nullptr),
      pd_(*this, own_cq_ ? nullptr : &known<Pd>(init.pd)),
      send_cq_(*this, own_cq_ ? own_cq_.get() : &known<Cq>(init.send_cq)),
      recv_cq_(*this, is_xrc(type_) ? send_cq_ : &known<Cq>(init.recv_cq)),
      srq_(*this, is_xrc(type_) ? nullptr : known_or_null<Srq>(init.srq)),
      index_(driver().objects.qp_indexes),
      qpn_(driver().block() << kQpIndexBits | index_),
      pd_number_(pd_ ? pd_->number() : 0),
      record_(driver().shared.qps[index_]),
      sq(*this, init.sq_sig_all != 0, pd_ ? pd_->allocator() : queue::allocate),
      table_entry_(driver().objects.qps, qpn_, this) {
  rq.make_queue();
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
  for (const auto& observer : driver().observers) observers.add(observer->observe(*this));
  statistics().reset();
  record_.peer_traffic.reset();
  statistics().send_depth = cap_.max_send_wr;
  auto& used = driver().shared.identity.qps_used;
  used = std::max<uint32_t>(used, index_ + 1);

  const AllLocks locks(*this);
  record_.device_index = static_cast<uint8_t>(device().info.index);
  // Release: the reset statistics, and the device. Pairs with shm::count_device().
  std::atomic_thread_fence(std::memory_order_release);
  record_.type = type_;
  record_.pd = pd_number_;
  record_.device = device().digest();
  follow_cq(*recv_cq_);
  record_.xrc_domain = xrcd_ ? xrcd_->identity() : 0;
  fill_entry(record_.load_word());
  if (type_ == kXrcSrqType) set_state(IBV_QPS_RTR);
}

void Qp::fill_entry(shm::StateWord word) {
  assert(recv_cq_->lock.is_locked());
  QpEntry& entry = driver().objects.qp_entry(qpn_);
  entry.qp = this;
  entry.tag = word.tag(qpn_);
  entry.qpn = qpn_;
  rq.describe(entry);
  entry.consumption = &record_.consumption[word.incarnation()];
  entry.statistics = &statistics();
  entry.recv_cq = recv_cq_;
}

void Qp::set_state(ibv_qp_state state) {
  // Seq_cst: either a requester sees this state and the fields before it in QpRecord::load_word(),
  // or our grace period sees its hazard pointer. A plain store is safe, since only the owner
  // changes the generation.
  record_.word.store(record_.load_word().in(state).bits, std::memory_order_seq_cst);
  driver().shared.advance_epoch();
}

Qp::~Qp() {
  const AllLocks locks(*this);
  driver().objects.qp_entry(qpn_).recv_cq = nullptr;
  shm::end_record(driver().shared, record_);
}

void Qp::retire() {
  const std::lock_guard one_at_a_time(modifying_);
  retired_ = true;
  revoke(IBV_QPS_RESET);
}

void Qp::follow_cq(const Cq& cq) {
  // Seq_cst: either a requester finds the new ring in QpRecord::load_cq(), or the resize waits for
  // its hazard pointer.
  if (&cq == recv_cq_) record_.cq.store(cq.ring_offset(), std::memory_order_seq_cst);
}

void Qp::raise(ibv_event_type event) {
  assert(type_ != IBV_QPT_XRC_RECV || os::is_held(driver().control));
  if (type_ != kXrcSrqType) {
    for (Qp* handle : handles) owner().raise(handle->async_events, {{.qp = handle->base()}, event});
  } else if (event == IBV_EVENT_QP_FATAL) {
    owner().raise(srq_->async_events, {{.srq = srq_}, IBV_EVENT_SRQ_ERR});
  }
}

void Qp::query(ibv_qp_attr& attr, ibv_qp_init_attr& init) {
  const std::lock_guard held(sq.lock());
  attr = attr_;
  base()->state = attr.qp_state = attr.cur_qp_state = record_.load_state();
  attr.sq_draining = attr.qp_state == IBV_QPS_SQD && sq.path()->has_begun();
  if (type_ != IBV_QPT_UD && attr.qp_state != IBV_QPS_RESET) attr.rq_psn = record_.expected_psn();
  init = {base()->qp_context, base()->send_cq, base()->recv_cq, base()->srq, cap_, type_,
          sq.signals_all()};
}

void Qp::modify(const ibv_qp_attr& wanted, uint32_t mask) {
  const std::lock_guard one_at_a_time(modifying_);
  if (retired_) refuse(EINVAL, {Reason::kWrongState, "a QP that is being destroyed"});
  std::unique_lock held(sq.lock());
  ibv_qp_attr now = attr_;
  held.unlock();
  now.qp_state = record_.load_state();
  const ibv_qp_attr next = modified(driver().profile, now, type_, wanted, mask);

  if (next.qp_state == IBV_QPS_RESET || next.qp_state == IBV_QPS_ERR) {
    revoke(next.qp_state);
  } else {
    const bool connects = type_ != IBV_QPT_UD && (mask & IBV_QP_AV);
    const queue::AddressVector address = connects ? device().port.resolve(next.ah_attr) : address_;
    if (now.qp_state == IBV_QPS_SQD && address.destination != address_.destination) {
      refuse(EOPNOTSUPP, {Reason::kUnsupported, "another dgid for a connected QP"});
    }
    if (connects && !driver().router().uses_wire(address.destination))
      driver().peers().introduce(next.dest_qp_num);
    // Connect to ourselves, so that a first datagram to this process's own QPs completes at once
    // too.
    if (type_ == IBV_QPT_UD && next.qp_state == IBV_QPS_RTR) driver().peers().introduce(qpn_);
    change_state(now.qp_state, next, mask, address);
    if (next.qp_state == IBV_QPS_RTR) driver().router().await_ports();
  }
  observers.tell(&QpObserver::modified, now.qp_state, next);
  std::unique_lock control(driver().control, std::defer_lock);
  if (type_ == IBV_QPT_XRC_RECV) control.lock();  // It guards the handles that raise() walks.
  held.lock();
  base()->state = next.qp_state;
  if (next.qp_state != now.qp_state) {
    sq.notify_when_drained((mask & IBV_QP_EN_SQD_ASYNC_NOTIFY) && wanted.en_sqd_async_notify);
  }
  sq.raise_event_if_drained();
}

void Qp::change_state(ibv_qp_state from, const ibv_qp_attr& next, uint32_t mask,
                      const queue::AddressVector& address) {
  const std::lock_guard control(driver().control);
  std::unique_ptr<Path> path;
  if (next.qp_state == IBV_QPS_RTR) address_ = address;
  if (next.qp_state == IBV_QPS_RTR) path = driver().router().open_path(*this, next);

  std::optional<AllLocks> locks(std::in_place, *this);
  if (path) path = sq.replace_path(std::move(path));
  // WRs advance the send PSN, so the copy in `next` may be stale.
  const uint32_t sq_psn = mask & IBV_QP_SQ_PSN ? next.sq_psn : attr_.sq_psn;
  attr_ = next;
  attr_.sq_psn = sq_psn;
  record_.access = next.qp_access_flags;
  record_.qkey = next.qkey;
  record_.dest_qpn = next.dest_qp_num;
  record_.dest_device = address_.destination.digest();
  record_.mtu = packet_mtu(type_, next);
  record_.min_rnr_timer = next.min_rnr_timer;
  record_.max_dest_rd_atomic = next.max_dest_rd_atomic;
  if (mask & IBV_QP_RQ_PSN) progress().expected_psn = next.rq_psn;
  shm::StateWord expected = record_.load_word().in(from);
  record_.change_state(expected, next.qp_state);  // If the QP has just failed, it stays so.
  driver().shared.advance_epoch();
  rq.allow_fast_posts(true);
  locks.reset();

  const std::lock_guard held(sq.lock());
  sq.ring_doorbell(false);
  if (next.qp_state == IBV_QPS_RTR) driver().peers().wake_requesters();
}

// Moves the QP to RESET or ERR, and waits for the requesters that are using it.
void Qp::revoke(ibv_qp_state state) {
  std::unique_lock control(driver().control);
  {
    const AllLocks locks(*this);
    set_state(state);
    rq.allow_fast_posts(false);
    if (state == IBV_QPS_RESET) {
      sq.clear();
      send_cq_->purge(*this);  // Polling the old CQEs would retire WRs that are gone.
    }
    sq.ring_doorbell(false);
  }
  Grace grace = await_requesters(os::kNever, &control);

  // Declared first, so that it is destroyed after the locks are released.
  std::unique_ptr<Path> old_path;
  const AllLocks locks(*this);
  leave_behind(std::move(grace.stragglers));
  if (state == IBV_QPS_ERR) return settle_error();
  recv_cq_->purge(*this);
  rq.clear();
  sq.clear();
  observers.tell(&QpObserver::emptied, retired_);
  statistics().link = shm::QpStatistics::Link::kNone;
  old_path = sq.replace_path(nullptr);
  attr_ = {.cap = cap_};
  established_raised_ = false;
  settle_delay_ = {};
  const bool straggling =
      driver().stragglers.incarnations_of(qpn_) >> record_.load_word().incarnation() & 1;
  begin_generation();
  if (!straggling || retired_) return;
  rq.make_queue();  // The stragglers may yet take WQEs from the old queue.
  fill_entry(record_.load_word());
}

// The QP's grace period. It gives up `control` while it waits, if that is not null.
Grace Qp::await_requesters(os::Instant deadline, std::unique_lock<std::mutex>* control) {
  // One incarnation must stay free of stragglers for use after the next reset, so the last one
  // waits for a stopped requester.
  const unsigned spoiled =
      driver().stragglers.incarnations_of(qpn_) | 1U << record_.load_word().incarnation();
  const bool last = std::popcount(spoiled) == shm::StateWord::kIncarnations;
  std::optional<Unlocked> meanwhile;
  if (control) meanwhile.emplace(*control);
  return driver().hazards().await(Revoked::qp(qpn_), deadline,
                                  last ? Grace::Stopped::kAwait : Grace::Stopped::kCancel);
}

// Keeps the QP's queues from reuse for as long as these stragglers may write to them.
void Qp::leave_behind(std::vector<Straggler> stragglers) {
  // A straggler of an earlier grace period never looks at this generation.
  std::erase_if(stragglers, [&](const Straggler& one) { return driver().stragglers.at_a_qp(one); });
  if (stragglers.empty()) return;
  const uint16_t tag = record_.load_word().tag(qpn_);
  const uint32_t srq = srq_ ? srq_->number() : 0;
  const auto [header, wqes] = rq.with_queue(
      [](queue::ReceiveQueue& queue) { return std::pair(queue.offset(), queue.wqes_offset()); });
  Stragglers::Group group{.requesters = std::move(stragglers), .qp_tag = tag, .srq = srq};
  for (const uint32_t block : {recv_cq_->ring_offset(), recv_cq_->entries_offset(), header, wqes}) {
    group.pins.push_back(driver().segment.pin(block));
  }
  // The stragglers' CQEs are dropped, so the WQEs that they take from an SRQ must be posted again.
  // The pinned offset tells that SRQ from a later one with its handle.
  group.ended = [&owner = driver(), tag, srq, offset = header] {
    owner.revocation.absorb_all();
    Srq* const found = ObjectTables::find(owner.objects.srqs, srq);
    if (!found || found->receives.offset() != offset) return;
    found->repost([&](queue::Token, uint32_t taker) { return taker == tag; });
  };
  driver().stragglers.add(std::move(group));
}

// Gives a QP in RESET its next generation whose incarnation has no stragglers.
void Qp::begin_generation() {
  const unsigned spoiled = driver().stragglers.incarnations_of(qpn_);
  shm::StateWord word = record_.load_word().next_generation();
  for (uint32_t i = 1; i < shm::StateWord::kIncarnations && (spoiled >> word.incarnation() & 1);
       ++i)
    word = word.next_generation();
  std::construct_at(&record_.progress[word.incarnation()]);
  std::construct_at(&record_.consumption[word.incarnation()]);
  fill_entry(word);
  record_.word.store(word.bits, std::memory_order_seq_cst);  // As in set_state().
}

// Flushes a QP in the error state, once its requesters have left. The caller holds AllLocks.
void Qp::settle_error() {
  if (rq.is_flushing()) return;
  observers.tell(&QpObserver::flushing);
  if (const uint8_t event = progress().event; event != 0 && event <= IBV_EVENT_QP_ACCESS_ERR + 1) {
    raise(static_cast<ibv_event_type>(event - 1));
  }
  recv_cq_->absorb();  // CQEs that have arrived go before the flushes.
  driver().objects.qp_entry(qpn_).tag = QpEntry::kNoTag;
  rq.start_flushing();
  sq.ring_doorbell(false);
  recv_cq_->observers.tell(&CqObserver::release_all);  // The last-WQE event must follow all CQEs.
  if (srq_) return raise(IBV_EVENT_QP_LAST_WQE_REACHED);
  rq.flush();
}

void Qp::attend() {
  const ibv_qp_state state = record_.load_state();
  if (state == IBV_QPS_RESET) return;
  if (progress().established && !std::exchange(established_raised_, true))
    raise(IBV_EVENT_COMM_EST);
  if (shm::QpRecord::can_receive(state)) driver().flushes.serve(driver().shared, record_);
  if (state != IBV_QPS_ERR || rq.is_flushing()) return;

  // The background thread serves all QPs, so it waits only for a moment, and comes back later.
  using std::chrono::microseconds;
  Grace grace = await_requesters(os::Clock::now() + microseconds(20), nullptr);
  if (!grace.over) {
    settle_delay_ =
        std::clamp<os::Duration>(2 * settle_delay_, microseconds(50), microseconds(250'000));
    return driver().background.defer({WakeUp::Kind::kQp, qpn_}, settle_delay_);
  }
  const AllLocks locks(*this);
  leave_behind(std::move(grace.stragglers));
  settle_error();
}

void Qp::lose(const Cq& overrun) {
  if (&overrun == send_cq_ || &overrun == recv_cq_) fail(IBV_EVENT_QP_FATAL);
}

void Qp::fail(std::optional<ibv_event_type> event) {
  driver().shared.fail(record_, record_.load_word(), event);
  attend();
}

[[gnu::noinline]] void Qp::fail_soon() {
  driver().shared.fail(record_, record_.load_word(), std::nullopt);
  driver().background.defer({WakeUp::Kind::kQp, qpn_});
}

void Qp::reopen_path(uint32_t block) {
  if (type_ == IBV_QPT_UD || statistics().link != shm::QpStatistics::Link::kLocal ||
      block_of(record_.dest_qpn) != block)
    return;
  std::unique_lock held(sq.lock());
  ibv_qp_attr attr = attr_;
  held.unlock();
  attr.rq_psn = record_.expected_psn();
  std::unique_ptr<Path> path = driver().router().open_path(*this, attr);
  const std::lock_guard sends(sq.lock());
  path = sq.replace_path(std::move(path));
  sq.ring_doorbell(false);
}

void Qp::forget(queue::Token token) {
  const AllLocks locks(*this);
  if (Path* path = sq.path()) path->drop_dead_peer();
  rq.forget(token);
}

}  // namespace hv::verbs
