#include "check/finding.hpp"

#include <array>

#include "os/unix_socket.hpp"

namespace hv::check {
namespace {

// A message holds these fields in turn, each ended by a zero byte.
constexpr std::array kFields{
    &Finding::message, &Finding::rule,    &Finding::level,   &Finding::reason, &Finding::identity,
    &Finding::pid,     &Finding::process, &Finding::command, &Finding::test,   &Finding::time,
    &Finding::routine, &Finding::host,    &Finding::slot};
constexpr std::array kDetailFields{&Detail::label, &Detail::text, &Detail::action, &Detail::stack};

}  // namespace

os::Fd connect_to_collector(const char* name) {
  if (!name || !*name) return {};
  os::Fd socket = os::connect_to(name);
  if (!socket && *name != '/') socket = os::connect_to(collector_path(name));
  return socket && os::is_our_user(os::credentials(socket)) ? std::move(socket) : os::Fd();
}

std::string Finding::encode() const {
  std::string bytes;
  for (const auto field : kFields) bytes += this->*field + '\0';
  for (const Detail& detail : details) {
    std::string part;
    for (const auto field : kDetailFields) part += detail.*field + '\0';
    if (bytes.size() + part.size() <= kLongest) bytes += part;
  }
  return bytes;
}

std::optional<Finding> Finding::decode(std::string_view bytes) {
  const auto take = [&](std::string& field) {
    const size_t end = bytes.find('\0');
    if (end == std::string_view::npos) return false;
    field = bytes.substr(0, end);
    bytes.remove_prefix(end + 1);
    return true;
  };
  Finding finding;
  for (const auto field : kFields) {
    if (!take(finding.*field)) return std::nullopt;
  }
  while (!bytes.empty()) {
    Detail& detail = finding.details.emplace_back();
    for (const auto field : kDetailFields) {
      if (!take(detail.*field)) return std::nullopt;
    }
  }
  return finding;
}

}  // namespace hv::check
