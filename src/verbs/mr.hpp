// Memory regions as programs see them. src/mr has their keys, and the ways to their bytes.
#pragma once

#include "verbs/device_memory.hpp"
#include "verbs/pd.hpp"

namespace hv::verbs {

// The control mutex guards it.
class Mr : public ibv_mr, public Object {
 public:
  using Struct = ibv_mr;
  static constexpr const char* kKind = "mr";

  struct Wanted {
    Pd* pd;
    void* address;
    size_t length;
    uint64_t iova;
    uint32_t access;
  };

  Mr(Context& opened, const Wanted& wanted, DeviceMemory* memory = nullptr);

  [[nodiscard]] const Wanted& wanted() const { return wanted_; }
  // The MR's lkey, from a copy that the program cannot overwrite.
  [[nodiscard]] uint32_t key() const { return region_.lkey(); }
  // ibv_rereg_mr. The keys stay the same, and on failure so does the MR.
  void register_again(const Wanted& wanted);

 private:
  void require_unused() override;
  void retire() override;
  void show(const Wanted& wanted);

  Wanted wanted_;
  Hold<Pd> pd_;
  Hold<DeviceMemory> memory_;
  mr::Region region_;
};

// ibv_advise_mr.
void prefetch(const Pd& pd, uint32_t advice, uint32_t flags, std::span<const ibv_sge> sges);

}  // namespace hv::verbs
