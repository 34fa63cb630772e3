// Which bytes lie in at least one region.
#pragma once

#include <map>

#include "os/mapping.hpp"

namespace hv::memory {

class Coverage {
 public:
  void add(os::Range range);
  // For a range that was added.
  void remove(os::Range range) noexcept;

  [[nodiscard]] bool touches(os::Range range) const;

  // Calls `visit` with each run of whole pages in `range` of which no byte is covered.
  template <class Visit>
  void for_each_free_pages(os::Range range, Visit visit) const {
    for (os::Range pages; !(pages = first_free_pages(range)).empty(); range.begin = pages.end) {
      visit(pages);
    }
  }
  [[nodiscard]] os::Range longest_free_pages(os::Range range) const;

 private:
  struct Edge {
    uint32_t depth;   // How many ranges cover the bytes from here to the next edge.
    uint32_t ranges;  // How many begin or end here.
  };

  [[nodiscard]] uint32_t depth_at(uintptr_t address) const;
  [[nodiscard]] os::Range first_free_pages(os::Range range) const;

  std::map<uintptr_t, Edge> edges_;
};

}  // namespace hv::memory
