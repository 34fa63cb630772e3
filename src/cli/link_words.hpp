// The words after the address in `hostverbs link`.
#pragma once

#include <optional>
#include <span>
#include <string>

#include "fabric/page.hpp"

namespace hv::cli {

// What a command line asks for. A setting that it does not name stays as it is.
struct LinkWords {
  // Throws BadSetting.
  static LinkWords parse(std::span<const std::string> words);

  [[nodiscard]] fabric::Impairment applied_to(fabric::Impairment before) const;

  // `down` and `clear` exclude all other words.
  std::optional<bool> down;
  bool clear = false;
  bool cut = false;
  std::optional<os::Duration> delay;
  std::optional<uint64_t> rate;
  std::optional<double> drop;
};

}  // namespace hv::cli
