// A QP's behaviour towards a peer that is a plain UDP socket.
#include <gtest/gtest.h>

#include <bit>

#include "os/fd.hpp"
#include "support/endpoint.hpp"
#include "transport/roce/icrc.hpp"
#include "wire/address.hpp"

namespace hv::test {
namespace {

using namespace std::chrono_literals;
using roce::Packet;
using Datagram = std::vector<std::byte>;

struct Socket {
  explicit Socket(const os::Address& at) : address(at) {
    const sockaddr_storage name = at.with_port(kRocePort);
    require_zero(bind(fd.get(), reinterpret_cast<const sockaddr*>(&name), sizeof name), "bind");
  }

  os::Address address;
  os::Fd fd{socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0)};
};

struct Packets : testing::Test {
  static constexpr uint32_t kQpn = 0x42;

  void SetUp() override { self.connect({std::bit_cast<ibv_gid>(peer.address), kQpn, kPsn}); }

  // Of ones, to the QP's buffer.
  Datagram request(uint32_t ahead, ibv_wr_opcode opcode = IBV_WR_RDMA_WRITE, uint32_t size = 8) {
    const Packet header{.opcode = opcode,
                        .wants_ack = true,
                        .qpn = self.card().qpn,
                        .psn = kPsn + ahead,
                        .address = self.card().address,
                        .rkey = self.card().rkey,
                        .length = 8,
                        .swap_add = 1};
    return sealed(header, is_answered(opcode) ? 0 : size);
  }

  Datagram sealed(const Packet& header, uint32_t size) {
    Datagram bytes(roce::packet_size(header, size));
    std::fill_n(roce::encode(header, size, bytes.data()), size, std::byte{1});
    roce::seal({peer.address, device}, 0, bytes);
    return bytes;
  }

  void send(const Datagram& bytes, const Socket* from = nullptr) {
    const sockaddr_storage name = device.with_port(kRocePort);
    sendto((from ? *from : peer).fd.get(), bytes.data(), bytes.size(), 0,
           reinterpret_cast<const sockaddr*>(&name), sizeof name);
  }

  Packet next() {
    require(readable(peer.fd.get(), kDeadline), "a packet");
    const roce::Bytes bytes(received.data(),
                            recv(peer.fd.get(), received.data(), received.size(), 0));
    EXPECT_TRUE(roce::is_intact({device, peer.address}, 0, bytes));
    return roce::decode(bytes).value();
  }

  void expect_ack(uint32_t ahead, uint8_t syndrome = roce::kAck) {
    const Packet answer = next();
    EXPECT_EQ(answer.kind, Packet::Kind::kAck);
    EXPECT_EQ(answer.qpn, kQpn);
    EXPECT_EQ(answer.psn, (kPsn + ahead) & kPsnMask);
    EXPECT_EQ(answer.syndrome, syndrome);
  }

  static constexpr uint32_t kPsn = 0xfffffe;
  const os::Address device = move_device_to_private_address();
  Socket peer{private_address(2)};
  Endpoint self{{.timeout = 12, .retry_cnt = 3}};
  std::array<std::byte, roce::kLongestPacket> received{};
};

TEST_F(Packets, ThatAreCutCorruptOrForeignAreDropped) {
  const Datagram good = request(0);
  for (size_t size = 0; size < good.size(); ++size) send({good.begin(), good.begin() + size});
  for (size_t at = 0; at < good.size(); ++at) {
    Datagram corrupt = good;
    corrupt[at] ^= std::byte{0x10};
    if (at != 4) send(corrupt);  // Switches may change that byte.
  }
  const Socket stranger(private_address(3));
  Datagram foreign = good;
  roce::seal({stranger.address, device}, 0, foreign);
  send(foreign, &stranger);

  // The answer to this one shows that all the others have been seen, and that none counted.
  send(request(1));
  expect_ack(0, roce::kSequenceNak);
  EXPECT_TRUE(holds(self.buffer.all(), 0));
  send(good);
  expect_ack(0);
  EXPECT_EQ(self.buffer.word(0), 0x0101010101010101U);
}

TEST_F(Packets, ThatAreRepeatedAreAnsweredAndNotExecutedAgain) {
  self.receive({.id = 1, .offset = kPage});
  self.receive({.id = 2, .offset = kPage});
  for (int i = 0; i < 2; ++i) {
    send(request(0, IBV_WR_SEND));
    expect_ack(0);
  }
  for (const uint32_t ahead : {1, 2, 1, 2}) {
    send(request(ahead, IBV_WR_ATOMIC_FETCH_AND_ADD));
    EXPECT_EQ(next().swap_add, ahead - 1);
  }
  EXPECT_EQ(self.buffer.word(0), 2U);
  EXPECT_EQ(self.next(), done(1));
  EXPECT_TRUE(stays_empty(self.cq));
}

TEST_F(Packets, ThatFindNoReceiveGetAnRnrNak) {
  send(request(0, IBV_WR_SEND));
  expect_ack(0, roce::kRnrNak + self.options.min_rnr_timer);
}

TEST_F(Packets, OfAFlushGetRnrNaksUntilItsSyncHasEnded) {
  Buffer file(kPage, Memory::kSharedFile);
  const Owned<ibv_mr> region =
      register_memory(self.pd, file.all(), kFullAccess | newer::kAccessFlushPersistent);
  const Datagram flush = sealed({.opcode = newer::kWrFlush,
                                 .qpn = self.card().qpn,
                                 .psn = kPsn,
                                 .address = address_of(file.data()),
                                 .rkey = region->rkey,
                                 .length = kPage,
                                 .placement = newer::kFlushPersistent},
                                0);
  send(flush);
  EXPECT_EQ(next().syndrome / 32, roce::kRnrNak / 32);
  EXPECT_TRUE(eventually([&] { return send(flush), next().kind == Packet::Kind::kResponse; }));
}

TEST_F(Packets, OfDatagramsCarryTheTrafficClassToTheReceiversHeader) {
  Endpoint ud({.type = IBV_QPT_UD});
  ud.connect(ud.card());
  ibv_ah_attr path = ud.path_to(ud.card());
  path.grh.traffic_class = 0xab;
  ud.links[0].ah = own(ibv_create_ah(ud.pd, &path));
  ud.receive({.id = 1, .offset = kPage});
  ud.post({.flags = 0});
  ASSERT_EQ(ud.next(), done(1));
  // An IPv4 header fills the last 20 of the 40 bytes, and its second byte is the TOS.
  EXPECT_EQ(ud.buffer.data()[kPage + 21], 0xab);
}

TEST_F(Packets, LongerThanTheirWriteAreInvalid) {
  send(request(0, IBV_WR_RDMA_WRITE, 12));
  expect_ack(0, roce::kInvalidRequestNak);
  EXPECT_EQ(next_event(self.context).event_type, IBV_EVENT_QP_REQ_ERR);
  EXPECT_TRUE(holds(self.buffer.all(), 0));
}

TEST_F(Packets, FromTheMiddleOfNoMessageAreInvalid) {
  send(sealed({.first = false, .qpn = self.card().qpn, .psn = kPsn}, 8));
  expect_ack(0, roce::kInvalidRequestNak);
}

TEST_F(Packets, OfAReadThatFailsHalfWayEndInANakAtThatPsn) {
  Buffer source(2 * kPage, Memory::kSharedFile);
  const Owned<ibv_mr> region = register_memory(self.pd, source.all());
  require_zero(truncate(source.path().c_str(), kPage), "truncate");
  send(sealed({.opcode = IBV_WR_RDMA_READ,
               .qpn = self.card().qpn,
               .psn = kPsn,
               .address = address_of(source.data()),
               .rkey = region->rkey,
               .length = 2 * kPage},
              0));
  EXPECT_EQ(next().kind, Packet::Kind::kResponse);
  expect_ack(1, roce::kAccessNak);
}

TEST_F(Packets, ThatAreRepeatedFromMemoryThatIsGoneFailTheRequest) {
  Endpoint patient({.memory = Memory::kSharedFile, .timeout = 0});
  patient.connect({std::bit_cast<ibv_gid>(peer.address), kQpn, kPsn});
  patient.post({.id = 1});
  require_zero(truncate(patient.buffer.path().c_str(), 0), "truncate");
  EXPECT_EQ(patient.next(), failed(1, IBV_WC_LOC_PROT_ERR));
}

TEST_F(Packets, OfASmallRequestLeaveInsideThePost) {
  self.post({.op = IBV_WR_RDMA_READ});
  EXPECT_TRUE(readable(peer.fd.get(), 0ms));
  EXPECT_EQ(next().opcode, IBV_WR_RDMA_READ);
}

TEST_F(Packets, OfReadsKeepToTheReadDepth) {
  const uint32_t depth = attributes_of(self.qp()).max_rd_atomic;
  for (uint32_t i = 0; i <= depth; ++i) self.post({.op = IBV_WR_RDMA_READ});
  EXPECT_EQ(self.next(), failed(0, IBV_WC_RETRY_EXC_ERR));
  while (readable(peer.fd.get(), 0ms)) {
    EXPECT_LT(roce::psn_distance(next().psn, self.card().psn), static_cast<int>(depth));
  }
}

TEST_F(Packets, ThatGetNoAnswerFailAfterAllTheRetries) {
  const auto start = Clock::now();
  self.post({.id = 1});
  EXPECT_EQ(self.next(), failed(1, IBV_WC_RETRY_EXC_ERR));
  EXPECT_GE(Clock::now() - start, 4 * 4096ns * (1 << 12));
}

TEST_F(Packets, InFlightDelayTheEventOfADrainedQueue) {
  Endpoint patient({.timeout = 0});
  patient.connect({std::bit_cast<ibv_gid>(peer.address), kQpn, kPsn});
  patient.post({.id = 1});
  Transition drain{{.qp_state = IBV_QPS_SQD, .en_sqd_async_notify = 1},
                   IBV_QP_STATE | IBV_QP_EN_SQD_ASYNC_NOTIFY};
  ASSERT_EQ(drain.apply(patient.qp()), 0);
  EXPECT_TRUE(attributes_of(patient.qp()).sq_draining);
  EXPECT_FALSE(readable(patient.context->async_fd, kGlance));
  send(sealed({.kind = Packet::Kind::kAck, .qpn = patient.card().qpn, .psn = next().psn}, 0));
  EXPECT_EQ(patient.next(), done(1));
  EXPECT_EQ(next_event(patient.context).event_type, IBV_EVENT_SQ_DRAINED);
}

}  // namespace
}  // namespace hv::test
