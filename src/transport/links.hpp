// The device's two links as one: which of them serves a QP, a datagram or a MAD.
#pragma once

#include "transport/local/local_link.hpp"
#include "transport/roce/wire.hpp"

namespace hv::transport {

class Links final : public verbs::Link {
 public:
  // Attaches itself to the device.
  Links(verbs::Driver& driver, const Settings& settings);
  ~Links() override;

  [[nodiscard]] uint32_t block() const override { return local_.block(); }
  [[nodiscard]] bool uses_wire(const os::Address& destination) const override;
  std::unique_ptr<verbs::Path> open_path(verbs::Qp& qp, const ibv_qp_attr& attr) override;
  verbs::PortHold hold_port(const os::Address& ours) override;
  verbs::PortHold hold_ports(const os::Address& listening, bool both_families) override;
  unsigned wake_requesters() override { return local_.wake_requesters(); }
  bool serve(uint32_t ring) override { return local_.serve(ring); }
  void broadcast(verbs::WakeUp wake_up) override { local_.broadcast(wake_up); }
  std::optional<verbs::MappedProcess> mapped_process(uint32_t block) override {
    return local_.mapped_process(block);
  }
  bool reach(uint32_t block) override;
  void send_mad(const verbs::MadPeer& receiver, const verbs::Mad& mad) override;

  void introduce(uint32_t qpn) override { local_.introduce(qpn); }
  void await_ports() override { wire_.ports.await_steering(); }
  void join_multicast() override { local_.join_multicast(); }
  verbs::Grace await_hazards(const verbs::Revoked& revoked, os::Instant deadline,
                             verbs::Grace::Stopped stopped) override;
  os::Instant wind_down() { return wire_.polling.wind_down(); }

 private:
  std::vector<std::shared_ptr<roce::UdpSocket>> open_sockets(const os::Address& listening,
                                                             bool both);
  void hear(uint32_t block, bool trusted, const IpcMessage& ipc, std::span<const std::byte> body);

  verbs::Driver& driver_;
  const bool always_wire_;
  LocalLink local_;
  roce::Wire wire_;
};

}  // namespace hv::transport
