#include "support/objects.hpp"

#include <poll.h>

#include <atomic>
#include <ostream>
#include <stdexcept>

namespace hv::test {
namespace {

std::atomic<int> contexts{0};

void expect_zero(int error, const char* verb) {
  if (error != 0) add_failure(std::string(verb) + " returned " + std::to_string(error));
}

}  // namespace

void Destroy::operator()(ibv_context* context) const {
  expect_zero(ibv_close_device(context), "ibv_close_device");
  --contexts;
}
void Destroy::operator()(ibv_pd* pd) const { expect_zero(ibv_dealloc_pd(pd), "ibv_dealloc_pd"); }
void Destroy::operator()(ibv_mr* mr) const { expect_zero(ibv_dereg_mr(mr), "ibv_dereg_mr"); }
void Destroy::operator()(ibv_comp_channel* channel) const {
  expect_zero(ibv_destroy_comp_channel(channel), "ibv_destroy_comp_channel");
}
void Destroy::operator()(ibv_cq* cq) const { expect_zero(ibv_destroy_cq(cq), "ibv_destroy_cq"); }
void Destroy::operator()(ibv_srq* srq) const {
  expect_zero(ibv_destroy_srq(srq), "ibv_destroy_srq");
}
void Destroy::operator()(ibv_qp* qp) const { expect_zero(ibv_destroy_qp(qp), "ibv_destroy_qp"); }
void Destroy::operator()(ibv_ah* ah) const { expect_zero(ibv_destroy_ah(ah), "ibv_destroy_ah"); }
void Destroy::operator()(ibv_td* td) const { expect_zero(ibv_dealloc_td(td), "ibv_dealloc_td"); }
void Destroy::operator()(ibv_dm* dm) const { expect_zero(ibv_free_dm(dm), "ibv_free_dm"); }
void Destroy::operator()(ibv_mw* mw) const { expect_zero(ibv_dealloc_mw(mw), "ibv_dealloc_mw"); }
void Destroy::operator()(ibv_xrcd* xrcd) const {
  expect_zero(ibv_close_xrcd(xrcd), "ibv_close_xrcd");
}

Owned<ibv_context> open_device(size_t index) {
  int count = 0;
  const std::unique_ptr<ibv_device*, void (*)(ibv_device**)> list(ibv_get_device_list(&count),
                                                                  ibv_free_device_list);
  require(list != nullptr && index < static_cast<size_t>(count), "ibv_get_device_list");
  auto context = own(ibv_open_device(list.get()[index]), "ibv_open_device");
  ++contexts;
  return context;
}

int open_contexts() { return contexts; }

ibv_device_attr limits_of(ibv_context* context) {
  ibv_device_attr limits{};
  require_zero(ibv_query_device(context, &limits), "ibv_query_device");
  return limits;
}

Owned<ibv_mr> register_memory(ibv_pd* pd, Bytes bytes, unsigned access) {
  return own(ibv_reg_mr(pd, bytes.data(), bytes.size(), access), "ibv_reg_mr");
}

ibv_qp_attr attributes_of(ibv_qp* qp) {
  constexpr int kEverything = (IBV_QP_DEST_QPN << 1) - 1;
  ibv_qp_attr attributes{};
  ibv_qp_init_attr initial{};
  require_zero(ibv_query_qp(qp, &attributes, kEverything, &initial), "ibv_query_qp");
  return attributes;
}

ibv_qp_state state_of(ibv_qp* qp) { return attributes_of(qp).qp_state; }

int set_state(ibv_qp* qp, ibv_qp_state state) {
  ibv_qp_attr attributes{.qp_state = state};
  return ibv_modify_qp(qp, &attributes, IBV_QP_STATE);
}

ibv_wc next_completion(ibv_cq* cq) {
  ibv_wc completion{};
  int count = 0;
  if (!eventually([&] { return (count = ibv_poll_cq(cq, 1, &completion)) != 0; })) {
    throw std::runtime_error("no completion came");
  }
  if (count != 1) throw std::runtime_error("ibv_poll_cq returned " + std::to_string(count));
  return completion;
}

ibv_async_event next_event(ibv_context* context) {
  if (!readable(context->async_fd, kDeadline)) throw std::runtime_error("no event came");
  ibv_async_event event{};
  require_zero(ibv_get_async_event(context, &event), "ibv_get_async_event");
  ibv_ack_async_event(&event);
  return event;
}

bool stays_empty(ibv_cq* cq) {
  ibv_wc completion{};
  bool seen = false;
  eventually([&] { return seen = ibv_poll_cq(cq, 1, &completion) != 0; }, kGlance);
  return !seen;
}

bool readable(int descriptor, std::chrono::milliseconds limit) {
  pollfd entry{.fd = descriptor, .events = POLLIN};
  return poll(&entry, 1, static_cast<int>(limit.count())) == 1;
}

bool operator==(const ibv_wc& completion, const Outcome& outcome) {
  const bool has_reason = outcome.status != IBV_WC_SUCCESS && outcome.status != IBV_WC_WR_FLUSH_ERR;
  return completion.wr_id == outcome.id && completion.status == outcome.status &&
         (!has_reason || completion.vendor_err != 0);
}

void PrintTo(const Outcome& outcome, std::ostream* out) {
  *out << "request " << outcome.id << ": " << ibv_wc_status_str(outcome.status);
}

}  // namespace hv::test

void PrintTo(const ibv_wc& completion, std::ostream* out) {
  PrintTo(hv::test::Outcome{completion.wr_id, completion.status}, out);
  *out << " (opcode " << completion.opcode << ", vendor_err " << completion.vendor_err << ")";
}

void PrintTo(ibv_wc_status status, std::ostream* out) { *out << ibv_wc_status_str(status); }
void PrintTo(ibv_event_type type, std::ostream* out) { *out << ibv_event_type_str(type); }
