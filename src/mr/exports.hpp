// The owner's side of mapped memory: which of its MRs lie in memory that is shareable already, and
// how a peer can map the same pages. Nothing is ever moved.
#pragma once

#include <functional>

#include "os/maps.hpp"

namespace hv::mr {

// In the owner's segment, where peers read it. It starts as zeros.
struct ExportTable {};

// The caller holds the control mutex.
class Exports {
 public:
  // One MR's use of an export. It ends after the MR's grace period.
  class Use {
   public:
    // For KeyEntry::export_id. 0 if peers cannot map the MR.
    [[nodiscard]] uint64_t id() const { return 0; }
  };

  // `withdrawn` tells peers to call Imports::sweep().
  Exports(ExportTable&, const std::function<void()>& /*withdrawn*/) {}

  // For an MR whose range begins in the shared mapping `first`.
  Use add(os::Range, const os::Vma& /*first*/) { return {}; }
};

}  // namespace hv::mr
