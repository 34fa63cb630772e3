#include "verbs/handle.hpp"

#include <memory>
#include <mutex>
#include <string_view>
#include <unordered_map>
#include <utility>

#include "base/fault.hpp"

namespace hv::verbs {
namespace {

struct ListedPointer {
  const char* kind;
  uint32_t number;
};
using ListedPointers = std::unordered_map<const void*, ListedPointer>;

// The list of pointers has no destructor, since at exit other threads may still be making calls.
struct Table {
  std::mutex mutex;
  ListedPointers* entries = nullptr;  // Null while empty, so that leak checkers find nothing.
  bool lost_parents = false;
} table;

}  // namespace

Handle::Handle(const void* pointer, const char* kind, uint32_t number)
    : pointer_(pointer), number_(number) {
  const std::lock_guard lock(table.mutex);
  if (!table.entries) table.entries = new ListedPointers;
  table.entries->emplace(pointer, ListedPointer{kind, number});
}

Handle::~Handle() {
  const std::lock_guard lock(table.mutex);
  if (!table.entries) return;  // A fork has lost the list.
  table.entries->erase(pointer_);
  if (table.entries->empty()) delete std::exchange(table.entries, nullptr);
}

std::optional<uint32_t> Handle::look_up(const void* pointer, const char* kind, int error) {
  if (!pointer) refuse(EINVAL, {Reason::kNoObject, kind});
  const std::lock_guard lock(table.mutex);
  if (table.entries) {
    const auto found = table.entries->find(pointer);
    if (found != table.entries->end() && found->second.kind == std::string_view(kind))
      return found->second.number;
  }
  if (!table.lost_parents)
    refuse(error, {Reason::kNoObject, kind, reinterpret_cast<uintptr_t>(pointer)});
  return std::nullopt;
}

// Taking the mutex before the fork could deadlock with another library's handler, so a child whose
// parent was changing the table starts a new one.
void Handle::after_fork_in_child() {
  if (table.mutex.try_lock()) return table.mutex.unlock();
  std::construct_at(&table)->lost_parents = true;
}

}  // namespace hv::verbs
