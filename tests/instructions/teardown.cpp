// count_teardown counts the instructions of one ibv_destroy_qp among few QPs and among many, all
// with flushes that nobody has polled. It fails if they grow with the number of the others.
#include <fmt/format.h>

#include <vector>

#include "bench/node.hpp"
#include "tracer.hpp"

namespace hv::test {
namespace {

using bench::Node;

void destroy_one_of(size_t count) {
  bench::require(let_parent_trace(), "PTRACE_TRACEME");
  const Node node(bench::Waiting::kSpin, static_cast<int>(count * Node::kDepth));
  std::array<char, 8> bytes{};
  const ibv_mr* region = node.messages(bytes);
  std::vector<ibv_qp*> qps(count);
  for (ibv_qp*& qp : qps) {
    qp = node.make_qp();
    Node::connect(qp, qp->qp_num);
    ibv_qp_attr attr{.qp_state = IBV_QPS_ERR};
    bench::succeeded(ibv_modify_qp(qp, &attr, IBV_QP_STATE), "ibv_modify_qp");
    for (uint32_t i = 0; i < Node::kDepth; ++i) Node::receive(qp, region, bytes.size());
  }
  // The first may pay for them all.
  bench::succeeded(ibv_destroy_qp(qps[count / 3]), "ibv_destroy_qp");
  begin_trace();
  ibv_destroy_qp(qps[count / 2]);
  end_trace();
  pause();
}

size_t instructions_among(size_t count) {
  const bench::Child child([=] { destroy_one_of(count); });
  size_t instructions = 0;
  trace_next([&](const Trace& trace) { instructions = trace.addresses.size(); });
  fmt::print("Among {} QPs: {} instructions\n", count, instructions);
  return instructions;
}

}  // namespace
}  // namespace hv::test

int main() try {
  using namespace hv::test;
  if (!may_trace()) return kSkipped;
  // Even one instruction for each completion would add 32,000.
  const size_t few = instructions_among(20);
  return instructions_among(2000) < few + 16'000 ? 0 : 1;
} catch (const std::exception& error) {
  fmt::print(stderr, "count_teardown: {}\n", error.what());
  return 2;
}
