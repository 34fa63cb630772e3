#include "verbs/opened_qp.hpp"

namespace hv::verbs {
namespace {

// The attributes of an XRC_RECV QP, from the segment of whichever process has it.
ibv_qp_attr look_up(Driver& driver, uint32_t qpn, const Xrcd& domain) {
  const bool ours = block_of(qpn) == driver.block();
  const std::optional<MappedProcess> other =
      ours ? std::nullopt : driver.peers().mapped_process(block_of(qpn));
  const shm::SegmentHeader& shared =
      other ? *other->segment.at<shm::SegmentHeader>(0) : driver.shared;
  const shm::QpRecord& record = shared.qps[index_of(qpn)];
  if (qpn > kQpnMask || (!ours && !other) || record.type != IBV_QPT_XRC_RECV ||
      record.xrc_domain != domain.identity()) {
    refuse(EINVAL, {Reason::kPeerMissing, "qp_num in that XRC domain"});
  }
  const ibv_qp_state state = record.load_state();
  if (state == IBV_QPS_RESET) return {};
  return {.qp_state = state,
          .cur_qp_state = state,
          .path_mtu = static_cast<ibv_mtu>(record.mtu % 8),
          .rq_psn = record.expected_psn(),
          .dest_qp_num = record.dest_qpn,
          .qp_access_flags = record.access,
          .max_dest_rd_atomic = record.max_dest_rd_atomic,
          .min_rnr_timer = record.min_rnr_timer,
          .port_num = kPort};
}

}  // namespace

OpenedQp& OpenedQp::open(Context& context, const ibv_qp_open_attr& attr) {
  constexpr uint32_t kNeeded = IBV_QP_OPEN_ATTR_NUM | IBV_QP_OPEN_ATTR_XRCD | IBV_QP_OPEN_ATTR_TYPE;
  if ((attr.comp_mask & ~IBV_QP_OPEN_ATTR_CONTEXT) != kNeeded)
    refuse(EINVAL, {Reason::kBadValue, "comp_mask", attr.comp_mask, kNeeded});
  if (const auto type = std::bit_cast<uint32_t>(attr.qp_type); type != IBV_QPT_XRC_RECV)
    refuse(EINVAL, {Reason::kBadValue, "qp_type", type, IBV_QPT_XRC_RECV});
  context.driver.peers().introduce(attr.qp_num);
  ibv_qp_init_attr_ex init{
      .qp_context = attr.comp_mask & IBV_QP_OPEN_ATTR_CONTEXT ? attr.qp_context : nullptr,
      .qp_type = IBV_QPT_XRC_RECV,
      .comp_mask = IBV_QP_INIT_ATTR_XRCD,
      .xrcd = attr.xrcd};
  return context.make<OpenedQp>(init, attr.qp_num);
}

OpenedQp::OpenedQp(Context& opened, ibv_qp_init_attr_ex& init, uint32_t qpn) : Qp(opened, init) {
  // So that no request is taken by the handle.
  driver().shared.qps[index_of(number())].xrc_domain = 0;
  base()->state = look_up(driver(), qpn, *xrcd()).qp_state;
  base()->qp_num = qpn;
  const auto found = driver().objects.qps.find(qpn);
  if (found == driver().objects.qps.end() || &found->second->owner() != &opened ||
      found->second->handles.empty()) {
    return;
  }
  found->second->handles.push_back(this);
  target_ = found->second;
}

OpenedQp::~OpenedQp() {
  if (target_) std::erase(target_->handles, this);
}

void OpenedQp::close(ibv_qp* handle) {
  Qp& closed = Qp::of(handle);
  Context& context = closed.owner();
  OpenedQp* opened = find(handle);
  std::unique_lock control(context.driver.control);
  Qp* target = opened ? std::exchange(opened->target_, nullptr) : &closed;
  const bool last = target && std::erase(target->handles, &closed) > 0 && target->handles.empty();
  // Do this under the mutex, since closing another handle may then free the QP.
  if (!opened) context.events.close(closed.async_events), closed.listed.reset();
  control.unlock();
  if (opened) context.destroy(*opened);
  if (last) context.destroy(*target);
}

Qp& OpenedQp::target() const {
  if (!target_) refuse(EOPNOTSUPP, {Reason::kUnsupported, "changes to another context's QP"});
  return *target_;
}

void OpenedQp::query_target(ibv_qp_attr& attr, ibv_qp_init_attr& init) {
  if (target_) {
    target_->query(attr, init);
  } else {
    attr = look_up(driver(), base()->qp_num, *xrcd());
  }
  base()->state = attr.qp_state;
  init = {.qp_context = base()->qp_context, .qp_type = IBV_QPT_XRC_RECV};
}

}  // namespace hv::verbs
