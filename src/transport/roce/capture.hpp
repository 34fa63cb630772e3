// A pcap file to which all of a command's processes append.
#pragma once

#include <string>

#include "transport/roce/udp_socket.hpp"

namespace hv::roce {

// Records packets for --pcap. Thread-safe without a lock: each record is one append.
class Capture {
 public:
  // With an empty path, the capture is false and records nothing.
  explicit Capture(const std::string& path);

  explicit operator bool() const { return static_cast<bool>(file_); }
  // True if other hosts write to this file too, so that each packet is recorded by its sender.
  [[nodiscard]] bool shared() const { return shared_; }
  void record(const RxBatch& batch) const;

 private:
  os::Fd file_;
  bool shared_;
};

}  // namespace hv::roce
