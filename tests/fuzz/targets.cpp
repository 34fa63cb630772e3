#include "fuzz/targets.hpp"

#include <cstring>

#include "cm/connection.hpp"
#include "transport/links.hpp"
#include "verbs/mr.hpp"

namespace hv::fuzz {
namespace {

struct Deaf final : cm::Connection::Output {
  void send(const cm::Message& message) override { cm::encode(message); }
  void report(rdma_cm_event_type, int, const cm::Message*) override {}
};

struct Nowhere final : transport::IpcSender {
  bool post(uint32_t, const transport::IpcMessage&, Input) override { return true; }
  std::shared_ptr<transport::Peer> find_ready(uint32_t, Outcome&) override { return nullptr; }
};

// A device with a region for each kind of access, and untouchable bytes around them.
struct Bench {
  static constexpr size_t kPart = 1024;
  static constexpr uint32_t kDepth = 4;

  Bench() {
    for (const uint32_t access :
         {uint32_t{IBV_ACCESS_LOCAL_WRITE}, 0x10fU, uint32_t{IBV_ACCESS_REMOTE_READ}}) {
      std::byte* start = &memory[(2 * regions.size() + 1) * kPart];
      regions.push_back(&context.make<verbs::Mr>(
          verbs::Mr::Wanted{&pd, start, kPart, reinterpret_cast<uintptr_t>(start), access}));
    }
  }
  ~Bench() { driver.loop.stop(); }

  verbs::Qp& make_qp(ibv_qp_type type, ibv_qp_attr& attr) {
    ibv_qp_init_attr_ex init{nullptr, cq.base(), cq.base(),           nullptr, {1, kDepth, 1, 1},
                             type,    0,         IBV_QP_INIT_ATTR_PD, &pd};
    init.comp_mask |= IBV_QP_INIT_ATTR_XRCD;
    init.xrcd = &xrcd;
    auto& qp = context.make<verbs::Qp>(init);
    const bool datagram = type == IBV_QPT_UD;
    attr = {.qp_state = IBV_QPS_INIT,
            .path_mtu = IBV_MTU_256,
            .dest_qp_num = qp.number(),
            .qp_access_flags = 0xf,
            .ah_attr = {.port_num = 1},
            .max_dest_rd_atomic = 2,
            .port_num = 1};
    qp.modify(attr, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT |
                        (datagram ? IBV_QP_QKEY : IBV_QP_ACCESS_FLAGS));
    attr.qp_state = IBV_QPS_RTR;
    qp.modify(attr,
              IBV_QP_STATE |
                  (datagram ? 0 : IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN) |
                  (is_reliable(type) ? IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER : 0));
    ibv_sge sge{reinterpret_cast<uintptr_t>(regions[0]->addr), kPart, regions[0]->lkey};
    ibv_recv_wr wr{.sg_list = &sge, .num_sge = 1};
    ibv_recv_wr* refused = nullptr;
    for (uint32_t i = 0; i < kDepth; ++i)
      type == IBV_QPT_XRC_RECV ? srq.post(&wr, &refused)
                               : verbs::Rq::post_recv(qp.base(), &wr, &refused);
    return qp;
  }

  // Only the first two regions may be written.
  [[nodiscard]] bool unharmed() const {
    const auto zeros = [&](size_t first, size_t end) {
      return std::all_of(&memory[first * kPart], memory.data() + end * kPart,
                         [](std::byte byte) { return byte == std::byte{0}; });
    };
    return zeros(0, 1) && zeros(2, 3) && zeros(4, 7);
  }

  std::array<std::byte, 7 * kPart> memory{};
  const Settings settings{.address = os::Address::loopback()};
  verbs::Driver driver{settings};
  transport::Links links{driver, settings};
  verbs::Context context{driver, *driver.devices.begin()};
  verbs::Pd& pd = context.make<verbs::Pd>();
  verbs::Cq& cq = context.make<verbs::Cq>(ibv_cq_init_attr_ex{.cqe = 64});
  verbs::Xrcd& xrcd = context.make<verbs::Xrcd>(
      ibv_xrcd_init_attr{IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS, -1});
  ibv_srq_attr srq_shape{kDepth, 1};
  verbs::Srq& srq = context.make<verbs::Srq>(pd, srq_shape, nullptr);
  ibv_qp_init_attr_ex context_shape{
      nullptr, cq.base(), cq.base(), &srq, {}, kXrcSrqType, 0, IBV_QP_INIT_ATTR_XRCD, &pd, &xrcd};
  std::vector<verbs::Mr*> regions;
  Nowhere nowhere;
  roce::Capture capture{""};
  roce::TimerQueue timers{driver.loop, [] {}};
  roce::Shaper shaper{driver, nowhere, capture, timers};
  roce::TxBatch tx{shaper};
};

}  // namespace

bool packet(Input input) {
  const std::optional<roce::Packet> first = roce::decode(input);
  if (!first || first->kind == roce::Packet::Kind::kUnknownRequest) return true;
  const roce::Flow flow{os::Address::loopback(), os::Address::loopback()};
  roce::is_intact(flow, 0, input);
  std::vector<std::byte> bytes(roce::packet_size(*first, first->payload.size()));
  std::ranges::copy(first->payload, roce::encode(*first, first->payload.size(), bytes.data()));
  roce::seal(flow, 7, bytes);
  const std::optional<roce::Packet> second = roce::decode(bytes);
  return second && roce::is_intact(flow, 0, bytes) && second->psn == first->psn &&
         second->address == first->address && std::ranges::equal(second->payload, first->payload);
}

bool mad(Input input) {
  const std::optional<cm::Message> message =
      cm::decode(input.first(std::min<size_t>(input.size(), 256)));
  if (!message) return true;
  cm::IpHeader::of(*message);
  cm::Connection::answer_stray(*message);
  Deaf output;
  const os::Instant now{std::chrono::seconds(1)};
  for (int steps = 0; steps < 10; ++steps) {
    cm::Connection connection(output, 1, std::chrono::milliseconds(1));
    if (steps % 2 == 0 && steps > 0) connection.connect({}, now);
    if (steps % 2 == 1) connection.receive({}, now);
    if (steps > 2)
      connection.accept({.kind = cm::Kind::kRep}, now),
          connection.receive({.kind = cm::Kind::kRep}, now);
    if (steps > 4) connection.establish(), connection.notify(now);
    if (steps > 6) connection.disconnect(now);
    connection.receive(*message, now);
    connection.expire(connection.due() == os::kNever ? now : connection.due());
  }
  return cm::decode(cm::encode(*message)) == message;
}

bool responder(Input input) {
  static Bench bench;
  if (input.empty()) return true;
  const auto type =
      std::array{IBV_QPT_RC, IBV_QPT_UC, IBV_QPT_UD, IBV_QPT_XRC_RECV}[int(input[0]) % 4];
  ibv_qp_attr attr{};
  verbs::Qp& qp = bench.make_qp(type, attr);
  auto& xrc_context = bench.context.make<verbs::Qp>(bench.context_shape);
  std::optional<roce::PacketResponder> target(std::in_place, qp, attr, bench.nowhere);
  // Each packet is a size in words, and that many words less the payload, which is all ones.
  for (input = input.subspan(1); !input.empty();) {
    std::vector<std::byte> bytes(4 * size_t(input[0]), std::byte{0xff});
    const Input header = input.subspan(1, std::min<size_t>({input.size() - 1, bytes.size(), 40}));
    std::ranges::copy(header, bytes.begin());
    input = input.subspan(1 + header.size());
    if (bytes.size() > 4) bytes[2] = bytes[3] = std::byte{0xff};
    std::optional<roce::Packet> packet = roce::decode(bytes);
    if (!packet || !packet->is_request()) continue;
    // No fuzzer would guess a key, so small numbers stand for the regions.
    if (packet->rkey < bench.regions.size()) {
      const ibv_mr& region = *bench.regions[packet->rkey];
      packet->rkey = region.rkey;
      packet->address += reinterpret_cast<uintptr_t>(region.addr);
    }
    if (packet->srqn == 0) packet->srqn = xrc_context.number();
    target->receive(*packet, {}, {}, bench.tx);
  }
  bench.tx.flush();
  target.reset();
  bench.context.destroy(qp);
  bench.context.destroy(xrc_context);
  return bench.unharmed();
}

}  // namespace hv::fuzz

#ifdef HOSTVERBS_FUZZ_TARGET
extern "C" int LLVMFuzzerTestOneInput(const std::byte* data, size_t size) {
  if (!hv::fuzz::HOSTVERBS_FUZZ_TARGET({data, size})) abort();
  return 0;
}
#endif
