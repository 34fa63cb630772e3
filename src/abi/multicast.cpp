// Attaching UD QPs to multicast groups.
#include "abi/entry.hpp"
#include "verbs/qp.hpp"

namespace hv::abi {
namespace {

using verbs::Qp;

// One QP's membership of one group. It holds the QP, so that ibv_destroy_qp gives EBUSY while the
// QP is attached. The control mutex guards it.
class Attachment : public verbs::Object {
 public:
  Attachment(verbs::Context& opened, Qp& qp, const os::Address& group)
      : Object(opened, "attachment"), qp_(*this, &qp), group_(group) {
    if (qp.attachments.contains(group)) refuse(EEXIST, {Reason::kInUse, "gid"});
    entry_ = &driver().shared.groups.add(group, qp.number());
    qp.attachments.emplace(group, this);
  }
  ~Attachment() override {
    // Relaxed: freeing the entry publishes no data.
    entry_->qpn.store(0, std::memory_order_relaxed);
    qp_->attachments.erase(group_);
  }

 private:
  verbs::Hold<Qp> qp_;
  os::Address group_;
  shm::GroupTable::Entry* entry_;
};

verbs::Object* attachment(Qp& qp, const ibv_gid& gid) {
  const std::lock_guard control(qp.driver().control);
  const auto found = qp.attachments.find(std::bit_cast<os::Address>(gid));
  return found == qp.attachments.end() ? nullptr : found->second;
}

}  // namespace

HV_EXPORT int ibv_attach_mcast(ibv_qp* handle, const ibv_gid* gid, uint16_t) {
  return status([&] {
    Qp& qp = usable<Qp>(handle);
    const auto group = std::bit_cast<os::Address>(*gid);
    if (qp.type() != IBV_QPT_UD)
      refuse(EINVAL, {Reason::kBadValue, "qp_type", qp.type(), IBV_QPT_UD});
    if (!group.is_multicast()) refuse(EINVAL, {Reason::kBadValue, "a GID that is not multicast"});
    qp.driver().peers().join_multicast();
    if (!attachment(qp, *gid)) qp.owner().make<Attachment>(qp, group);
  });
}

HV_EXPORT int ibv_detach_mcast(ibv_qp* handle, const ibv_gid* gid, uint16_t) {
  return status([&] {
    Qp& qp = usable<Qp>(handle);
    verbs::Object* attached = attachment(qp, *gid);
    if (!attached) refuse(EINVAL, {Reason::kBadValue, "a group that the QP is not attached to"});
    qp.owner().destroy(*attached);
  });
}

}  // namespace hv::abi
