#include "collector.hpp"

#include <poll.h>
#include <unistd.h>

#include "check/words.hpp"
#include "os/unix_socket.hpp"

namespace hv::cli {

void Collector::collect(int interrupt) {
  while (listener_ || !sources_.empty()) {
    std::vector<pollfd> watched{{interrupt, POLLIN},
                                {out_of_descriptors_ ? -1 : listener_.get(), POLLIN}};
    for (const Source& source : sources_) watched.push_back({source.socket.get(), POLLIN});
    poll(watched.data(), watched.size(), -1);
    accept_all();
    read_all();
    if (watched.front().revents != 0) return;
  }
}

void Collector::finish() {
  // What is on its way can still be accepted and read after this, but nothing more can be sent.
  shutdown(listener_.get(), SHUT_RD);
  for (accept_all(); !sources_.empty(); accept_all()) {
    for (const Source& source : sources_) shutdown(source.socket.get(), SHUT_RD);
    read_all();
  }
}

void Collector::accept_all() {
  if (!listener_) return;
  while (os::Fd socket = os::accept_from(listener_)) {
    // Only our user can reach a cluster's path. Credentials may be unclear once a sender has ended.
    if (os::has_path(listener_) || os::is_our_user(os::credentials(socket))) add(std::move(socket));
  }
  out_of_descriptors_ = errno == EMFILE || errno == ENFILE;
}

void Collector::read_all() {
  sources_.remove_if([this](Source& source) {
    if (read_from(source)) return false;
    add_repeats(source);
    out_of_descriptors_ = false;
    return true;
  });
}

// False at the end.
bool Collector::read_from(Source& source) {
  const auto receive = [&] {
    return os::receive_message(source.socket, std::as_writable_bytes(std::span(buffer_)),
                               &source.tally);
  };
  ssize_t size = 0;
  while ((size = receive()) > 0) {
    const auto finding = check::Finding::decode({buffer_.data(), static_cast<size_t>(size)});
    const auto slot = finding ? check::number_in<size_t>(finding->slot) : std::nullopt;
    if (slot && *slot < std::tuple_size_v<check::Tally>) source.totals[*slot] = &log_.add(*finding);
  }
  return size < 0 && errno == EAGAIN;
}

void Collector::add_repeats(const Source& source) {
  for (const auto& [slot, total] : source.totals) {
    uint64_t times = 0;
    const bool known = pread(source.tally.get(), &times, sizeof times, slot * sizeof times) > 0;
    total->times += known ? times : 1;
  }
}

}  // namespace hv::cli
