// The pointers that a program holds to contexts and their objects. A control call looks its
// arguments up before it follows them, as the kernel looks up a handle. The data path never does.
#pragma once

#include <cstdint>
#include <optional>

namespace hv::verbs {

// Lists one pointer as valid for as long as it lives. Thread-safe: one mutex guards the list, and
// comes after all other locks.
class Handle {
 public:
  // `kind` is a literal that names the struct, and `number` is the struct's `handle` field.
  Handle(const void* pointer, const char* kind, uint32_t number = 0);
  ~Handle();
  Handle(const Handle&) = delete;
  Handle& operator=(const Handle&) = delete;

  [[nodiscard]] uint32_t number() const { return number_; }

  // The `number` that a pointer is listed with. Refuses a null pointer with EINVAL, and a pointer
  // that is not listed as this kind with `error`. Gives nothing instead if a fork has lost the
  // list, so that the pointer may be the parent's.
  static std::optional<uint32_t> look_up(const void* pointer, const char* kind, int error);

  static void after_fork_in_child();

 private:
  const void* pointer_;
  uint32_t number_;
};

}  // namespace hv::verbs
