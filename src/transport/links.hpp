// The device's two links as one: which of them serves a QP, a datagram or a MAD.
#pragma once

#include "transport/local/local_link.hpp"
#include "transport/roce/wire.hpp"

namespace hv::transport {

// Owns both links. The interfaces that it implements name their locks.
class Links final : verbs::Router, verbs::MadSender, verbs::HazardScan {
 public:
  // Attaches the links to the driver, and starts to accept peers.
  Links(verbs::Driver& driver, const Settings& settings);
  ~Links();

  // Sends the delayed ACKs. Returns until when the process should stay to answer retransmits.
  os::Instant wind_down() { return wire_.polling.wind_down(); }

 private:
  [[nodiscard]] bool uses_wire(const os::Address& destination) const override;
  std::unique_ptr<verbs::Path> open_path(verbs::Qp& qp, const ibv_qp_attr& attr) override;
  verbs::PortHold hold_port(const os::Address& ours) override;
  verbs::PortHold hold_ports(const os::Address& listening, bool both_families) override;
  void await_ports() override { wire_.ports.await_steering(); }
  bool reach(uint32_t block) override;
  void send(const verbs::MadPeer& receiver, const verbs::Mad& mad) override;
  verbs::Grace await(const verbs::Revoked& revoked, os::Instant deadline,
                     verbs::Grace::Stopped stopped) override;

  std::vector<std::shared_ptr<roce::UdpSocket>> open_sockets(
      const std::vector<os::Address>& addresses);
  void hear(uint32_t block, bool trusted, const IpcMessage& ipc, std::span<const std::byte> body);

  verbs::Driver& driver_;
  const bool always_wire_;
  LocalLink local_;
  roce::Wire wire_;
};

}  // namespace hv::transport
