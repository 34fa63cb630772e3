// Gathers the check::PostMortems of a run's processes, for the case that the command fails.
#pragma once

#include <map>

#include "check/post_mortem.hpp"

namespace hv::cli {

class PostMortems {
 public:
  // Reads the PostMortem in a process's memfd. `has_failed` says that the process has ended, and
  // not by exit(0).
  void read(const os::Fd& file, bool has_failed);

  // An error for each wait that never ended, and then one note on what chaos did last.
  [[nodiscard]] std::vector<check::Finding> findings() const;

 private:
  struct Act {
    // The greater is the more telling: that of a process which failed, and then the later.
    std::pair<bool, int64_t> rank;
    check::Finding finding;
  };

  std::map<std::string, check::Finding> hangs_;  // By their identities.
  std::map<size_t, Act> acts_;                   // By their kinds.
};

}  // namespace hv::cli
