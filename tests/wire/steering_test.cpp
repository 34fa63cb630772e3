// The discovery of a shared port's indexes, on real sockets and a simulated clock.
#include <gtest/gtest.h>
#include <poll.h>

#include <array>
#include <functional>
#include <map>
#include <set>

#include "transport/roce/udp_socket.hpp"
#include "wire/address.hpp"

namespace hv::roce {
namespace {

// Each socket stands for one process. Blocks count from 1, in the order of joining.
class SharedPort : public testing::Test {
 protected:
  void join(int count) {
    for (int i = 0; i < count; ++i) {
      sockets_.try_emplace(++last_block_, address_);
      settle();
    }
  }

  void stop(uint32_t first, uint32_t last) {
    for (uint32_t block = first; block <= last; ++block) stopped_.insert(block);
  }

  void leave(uint32_t block) {
    sockets_.erase(block);
    for (auto& [other, socket] : sockets_) {
      if (socket.steering.sharers.erase(block) == 0) continue;
      socket.steering.note_departure(block, now_);
      socket.steering.note_others();
    }
    settle();
  }

  // Whether a block's packets go to its socket. Without an entry in the BPF program the kernel
  // picks by flow, so one flow could be right by luck.
  bool reaches(uint32_t block) {
    std::array<std::byte, kLongestPacket> bytes{};
    const Packet packet{.qpn = block << kQpIndexBits | 2};
    encode(packet, 0, bytes.data());
    const sockaddr_storage name = address_.address.with_port(kRocePort);
    for (int flows = 0; flows < 8; ++flows) {
      for (auto& [other, socket] : sockets_) take_probes(socket);
      const os::Fd sender(socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0));
      sendto(sender.get(), bytes.data(), packet_size(packet, 0), 0,
             reinterpret_cast<const sockaddr*>(&name), sizeof name);
      pollfd arrival{sockets_.at(block).fd(), POLLIN};
      if (poll(&arrival, 1, 2000) != 1) return false;
    }
    return true;
  }

 private:
  // Empties the socket.
  static std::vector<Probe> take_probes(UdpSocket& socket) {
    std::vector<Probe> probes;
    std::array<std::byte, kLongestPacket> buffer{};
    for (RxBatch batch; socket.receive(buffer, batch) == UdpSocket::Received::kBatch;) {
      if (const auto probe = Probe::in(batch.bytes)) probes.push_back(*probe);
    }
    return probes;
  }

  // False if no running process had a probe to answer.
  bool answer_probes() {
    bool answered = false;
    for (auto& [block, socket] : sockets_) {
      if (stopped_.contains(block)) continue;
      for (const Probe& probe : take_probes(socket)) {
        if (probe.asker != block) socket.steering.sharers.insert(probe.asker);
        UdpSocket& asker = sockets_.at(probe.asker);
        asker.steering.hear(asker, probe.asker, block, probe.discovery, be16toh(probe.index));
        answered = true;
      }
    }
    return answered;
  }

  // Lets ten seconds pass. The oldest process goes last, so its BPF program is the one that stays.
  void settle() {
    for (int step = 0; step < 100; ++step) {
      now_ += std::chrono::milliseconds(100);
      for (auto& [block, socket] : sockets_) {
        if (stopped_.contains(block)) continue;
        socket.steering.attend(socket, block, now_);
        for (int round = 0; round < 100; ++round) {
          if (!answer_probes()) break;
        }
      }
    }
  }

  const os::InterfaceAddress address_{test::private_address(1)};
  std::map<uint32_t, UdpSocket, std::greater<>> sockets_;  // By block, the newest first.
  std::set<uint32_t> stopped_;
  uint32_t last_block_ = 0;
  // Far ahead of the real clock, by which Steering dates an answer.
  os::Instant now_ = os::Clock::now() + std::chrono::hours(1);
};

TEST_F(SharedPort, ANewProcessFindsItsIndexBehindStoppedOnes) {
  join(9);
  stop(1, 9);
  join(1);
  EXPECT_TRUE(reaches(10));
}

TEST_F(SharedPort, ASocketThatMovesIsFoundBehindStoppedOnes) {
  join(9);
  stop(2, 6);
  leave(7);
  for (const uint32_t block : {1, 8, 9}) EXPECT_TRUE(reaches(block)) << block;
}

TEST_F(SharedPort, AStoppedProcessKeepsItsIndex) {
  join(4);
  stop(1, 2);
  leave(3);
  for (const uint32_t block : {1, 2, 4}) EXPECT_TRUE(reaches(block)) << block;
}

}  // namespace
}  // namespace hv::roce
