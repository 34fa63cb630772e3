// ibv_open_qp: a further handle of an XRC_RECV QP. The handle is itself a QP that stays in RESET,
// so that whatever is posted to it is refused. The control mutex guards `target_`.
#pragma once

#include "verbs/qp.hpp"

namespace hv::verbs {

class OpenedQp final : public Qp {
 public:
  static OpenedQp& open(Context& context, const ibv_qp_open_attr& attr);
  // Null for a handle that ibv_open_qp did not make.
  static OpenedQp* find(ibv_qp* handle) { return dynamic_cast<OpenedQp*>(&Qp::of(handle)); }
  // Destroys a handle of an XRC_RECV QP, from ibv_create_qp_ex or ibv_open_qp, and with the last
  // handle the QP.
  static void close(ibv_qp* handle);

  OpenedQp(Context& opened, ibv_qp_init_attr_ex& init, uint32_t qpn);
  ~OpenedQp() override;

  // Refuses if the QP belongs to another context.
  [[nodiscard]] Qp& target() const;
  void query_target(ibv_qp_attr& attr, ibv_qp_init_attr& init);

 private:
  Qp* target_ = nullptr;  // The QP, if it belongs to our context. This handle then keeps it alive.
};

}  // namespace hv::verbs
