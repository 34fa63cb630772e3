// Where packets go: to a UDP socket, or over a Unix socket to a process that shares no memory.
#pragma once

#include "transport/ipc.hpp"
#include "transport/roce/udp_socket.hpp"

namespace hv::roce {

// Between processes of one host, an IPC message stands for the IP and UDP headers.
inline transport::IpcMessage message_for(transport::IpcMessage::Kind kind, const Flow& flow,
                                         size_t segment = 0) {
  return {.kind = kind,
          .segment = static_cast<uint16_t>(segment),
          .source_port = flow.source_port,
          .traffic_class = flow.traffic_class,
          .source = flow.source,
          .destination = flow.destination};
}

inline Flow flow_of(const transport::IpcMessage& ipc) {
  return {ipc.source, ipc.destination, ipc.source_port, static_cast<uint8_t>(ipc.traffic_class)};
}

// The way to a peer. It does not keep its socket open.
struct Route {
  UdpSocket* socket = nullptr;  // If null, packets go in IPC messages to the holder of `block`.
  Flow flow;
  // The peer's block of QP numbers. Steering gives a whole batch to one process, so packets for
  // different blocks never share a batch.
  uint32_t block = 0;

  // True if a batch has come from the peer that this route leads to.
  [[nodiscard]] bool leads_back(const RxBatch& batch) const {
    return socket ? batch.block == 0 && batch.flow.source == flow.destination &&
                        batch.flow.destination == flow.source
                  : batch.block == block;
  }
  bool operator==(const Route&) const = default;
};

}  // namespace hv::roce
