#include "verbs/qp_attributes.hpp"

#include <bit>
#include <optional>

#include "base/fault.hpp"
#include "base/opcodes.hpp"

namespace hv::verbs {
namespace {

struct Masks {
  uint32_t required = 0;
  uint32_t optional = 0;
};

// Each half of an XRC connection ignores the attributes of the other, as in Linux.
uint32_t ignored_by(ibv_qp_type type) {
  if (type == IBV_QPT_XRC_SEND) return IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
  return type == IBV_QPT_XRC_RECV ? IBV_QP_MAX_QP_RD_ATOMIC | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY
                                  : 0;
}

std::optional<Masks> transition(ibv_qp_state from, ibv_qp_state to, ibv_qp_type type) {
  const auto ud = [&](uint32_t mask) { return type == IBV_QPT_UD ? mask : 0; };
  const auto rc = [&](uint32_t mask) { return is_reliable(type) ? mask & ~ignored_by(type) : 0; };
  const auto connected = [&](uint32_t mask) { return type != IBV_QPT_UD ? mask : 0; };
  const auto is = [&](ibv_qp_state a, ibv_qp_state b) { return from == a && to == b; };

  const uint32_t access = ud(IBV_QP_QKEY) | connected(IBV_QP_ACCESS_FLAGS);
  const uint32_t initial = access | IBV_QP_PKEY_INDEX | IBV_QP_PORT;
  const uint32_t responder = rc(IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER);
  const uint32_t requester =
      rc(IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC);
  const uint32_t running = access | IBV_QP_CUR_STATE | rc(IBV_QP_MIN_RNR_TIMER);
  const uint32_t migration = connected(IBV_QP_PATH_MIG_STATE);

  if (to == IBV_QPS_RESET || (to == IBV_QPS_ERR && from != IBV_QPS_RESET)) return Masks{};
  if (is(IBV_QPS_RESET, IBV_QPS_INIT)) return Masks{initial};
  if (is(IBV_QPS_INIT, IBV_QPS_INIT)) return Masks{0, initial};
  if (is(IBV_QPS_INIT, IBV_QPS_RTR)) {
    return Masks{
        responder | connected(IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN),
        access | IBV_QP_PKEY_INDEX};
  }
  if (is(IBV_QPS_RTR, IBV_QPS_RTS)) return Masks{requester | IBV_QP_SQ_PSN, running | migration};
  if (is(IBV_QPS_RTS, IBV_QPS_RTS) || is(IBV_QPS_SQD, IBV_QPS_RTS))
    return Masks{0, running | migration};
  if (is(IBV_QPS_SQE, IBV_QPS_RTS)) return Masks{0, running};
  if (is(IBV_QPS_RTS, IBV_QPS_SQD)) return Masks{0, IBV_QP_EN_SQD_ASYNC_NOTIFY};
  if (is(IBV_QPS_SQD, IBV_QPS_SQD)) {
    return Masks{0, access | IBV_QP_PKEY_INDEX | connected(IBV_QP_AV) | rc(IBV_QP_PORT) |
                        responder | requester | migration};
  }
  return std::nullopt;
}

}  // namespace

ibv_qp_attr modified(const Profile& profile, const ibv_qp_attr& now, ibv_qp_type type,
                     const ibv_qp_attr& wanted, uint32_t mask) {
  mask &= ~ignored_by(type);
  const auto raw = [](const auto& state) { return std::bit_cast<uint32_t>(state); };
  if (mask & IBV_QP_STATE) require_at_most("qp_state", raw(wanted.qp_state), IBV_QPS_ERR);
  if ((mask & IBV_QP_CUR_STATE) && raw(wanted.cur_qp_state) != now.qp_state) {
    refuse(EINVAL, {Reason::kWrongState, "cur_qp_state", raw(wanted.cur_qp_state), now.qp_state});
  }
  const ibv_qp_state to = mask & IBV_QP_STATE ? wanted.qp_state : now.qp_state;
  const std::optional<Masks> masks = transition(now.qp_state, to, type);
  if (!masks) refuse(EINVAL, {Reason::kWrongState, "qp_state", to, now.qp_state});
  if (masks->required & ~mask) {
    refuse(EINVAL, {Reason::kMissingAttribute, "attr_mask", mask, masks->required});
  }
  require_supported("attr_mask", mask, ~uint32_t{IBV_QP_ALT_PATH | IBV_QP_RATE_LIMIT});
  // A QP with no alternate path is always in this state.
  if ((mask & IBV_QP_PATH_MIG_STATE) && raw(wanted.path_mig_state) != IBV_MIG_MIGRATED)
    refuse(EOPNOTSUPP, {Reason::kUnsupported, "a path_mig_state other than IBV_MIG_MIGRATED"});
  const uint32_t allowed = masks->required | masks->optional | IBV_QP_STATE;
  if (mask & ~allowed) refuse(EINVAL, {Reason::kForbiddenAttribute, "attr_mask", mask, allowed});

  ibv_qp_attr next = to == IBV_QPS_RESET ? ibv_qp_attr{.cap = now.cap} : now;
  next.qp_state = to;
  const auto take = [&](uint32_t bit, auto field, const char* name, uint64_t most) {
    if (!(mask & bit)) return;
    require_at_most(name, wanted.*field, most);
    next.*field = wanted.*field;
  };
  using Attr = ibv_qp_attr;
  take(IBV_QP_PKEY_INDEX, &Attr::pkey_index, "pkey_index", 0);
  take(IBV_QP_QKEY, &Attr::qkey, "qkey", UINT32_MAX);
  take(IBV_QP_ACCESS_FLAGS, &Attr::qp_access_flags, "qp_access_flags", UINT32_MAX);
  take(IBV_QP_DEST_QPN, &Attr::dest_qp_num, "dest_qp_num", kQpnMask);
  take(IBV_QP_MAX_DEST_RD_ATOMIC, &Attr::max_dest_rd_atomic, "max_dest_rd_atomic",
       profile.max_qp_rd_atom);
  take(IBV_QP_MAX_QP_RD_ATOMIC, &Attr::max_rd_atomic, "max_rd_atomic", profile.max_qp_rd_atom);
  take(IBV_QP_MIN_RNR_TIMER, &Attr::min_rnr_timer, "min_rnr_timer", 31);
  take(IBV_QP_TIMEOUT, &Attr::timeout, "timeout", 31);
  take(IBV_QP_RETRY_CNT, &Attr::retry_cnt, "retry_cnt", 7);
  take(IBV_QP_RNR_RETRY, &Attr::rnr_retry, "rnr_retry", 7);
  // The kernel, too, keeps only a PSN's low bits.
  if (mask & IBV_QP_RQ_PSN) next.rq_psn = wanted.rq_psn & kPsnMask;
  if (mask & IBV_QP_SQ_PSN) next.sq_psn = wanted.sq_psn & kPsnMask;
  if (mask & IBV_QP_AV) next.ah_attr = wanted.ah_attr;
  if (mask & IBV_QP_PORT) check_port(next.port_num = wanted.port_num);
  if (mask & IBV_QP_PATH_MTU) {
    const uint32_t mtu = raw(wanted.path_mtu);
    if (mtu < IBV_MTU_256 || mtu > kLargestMtu) {
      refuse(EINVAL, {Reason::kBadValue, "path_mtu", mtu, kLargestMtu});
    }
    next.path_mtu = wanted.path_mtu;
  }
  return next;
}

}  // namespace hv::verbs
