// ibv_open_qp: a further handle of a receiving XRC QP. It is itself a QP that stays in RESET, so
// that whatever is posted to it is refused.
#pragma once

#include "verbs/qp.hpp"

namespace hv::verbs {

class OpenedQp final : public Qp {
 public:
  static OpenedQp& open(Context& context, const ibv_qp_open_attr& attr);
  // Null for a handle that ibv_open_qp did not make.
  static OpenedQp* find(ibv_qp* handle) { return dynamic_cast<OpenedQp*>(&Qp::of(handle)); }
  // Ends a receiving XRC QP's handle of either kind, and with the last one the QP.
  static void close(ibv_qp* handle);

  OpenedQp(Context& opened, ibv_qp_init_attr_ex& init, uint32_t qpn);
  ~OpenedQp() override;

  // Refuses if the QP belongs to another context.
  [[nodiscard]] Qp& target() const;
  void query_target(ibv_qp_attr& attr, ibv_qp_init_attr& init);

 private:
  Qp* target_ = nullptr;  // If it is of our context. It then lasts while we do.
};

}  // namespace hv::verbs
