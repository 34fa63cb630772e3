#include "transport/roce/capture.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/uio.h>
#include <unistd.h>

#include <cstring>

#include "base/cluster_variables.hpp"
#include "os/complain.hpp"

namespace hv::roce {

Capture::Capture(const std::string& path) : shared_(is_cluster_pcap(path)) {
  if (path.empty()) return;
  file_ = os::Fd::uninherited(
      os::checked(open(path.c_str(), O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0600),
                  "opening the HOSTVERBS_PCAP file"));
  // The pcap file header, in host byte order: nanosecond times, version 2.4, whole packets, and raw
  // IP with no link layer.
  const struct {
    uint32_t magic = 0xa1b23c4d;
    uint16_t major = 2, minor = 4;
    uint32_t zone = 0, accuracy = 0, longest = 65535, link = 101;
  } header;
  flock(file_.get(), LOCK_EX);
  if (lseek(file_.get(), 0, SEEK_END) == 0) {
    os::checked(write(file_.get(), &header, sizeof header), "writing the HOSTVERBS_PCAP file");
  }
  flock(file_.get(), LOCK_UN);
}

void Capture::record(const RxBatch& batch) const {
  const os::NoCancel no_cancel;
  timespec now{};
  clock_gettime(CLOCK_REALTIME, &now);
  uint16_t id = 0;
  for (size_t at = 0; at < batch.bytes.size(); at += batch.segment) {
    const Bytes packet = batch.bytes.subspan(at, std::min(batch.segment, batch.bytes.size() - at));
    OuterHeaders envelope(batch.flow, packet.size(), id++);
    const auto size = static_cast<uint32_t>(envelope.size + packet.size());
    std::array header{static_cast<uint32_t>(now.tv_sec), static_cast<uint32_t>(now.tv_nsec), size,
                      size};
    const std::array<iovec, 3> parts{{{header.data(), sizeof header},
                                      {envelope.data.data(), envelope.size},
                                      {const_cast<std::byte*>(packet.data()), packet.size()}}};
    // Each record is one append, so that records of different processes never interleave.
    if (writev(file_.get(), parts.data(), parts.size()) < 0) {
      os::complain("cannot write the capture", strerrordesc_np(errno));
    }
  }
}

}  // namespace hv::roce
