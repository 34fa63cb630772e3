// An open device, which owns the objects that were made through it.
#pragma once

#include <list>

#include "os/event_queue.hpp"
#include "verbs/driver.hpp"
#include "verbs/handle.hpp"

namespace hv::verbs {

class Context;

// Constructors and destructors run under the control mutex. A class that programs see names the
// `Struct` that they get, and its `kKind`.
class Object {
 public:
  explicit Object(Context& context);
  virtual ~Object() = default;
  Object(const Object&) = delete;
  Object& operator=(const Object&) = delete;

  [[nodiscard]] Context& owner() const { return owner_; }
  [[nodiscard]] Driver& driver() const { return driver_; }
  [[nodiscard]] Device& device() const { return device_; }

  // The objects that hold this one, each once for every Hold. The control mutex guards the list.
  [[nodiscard]] const std::list<const Object*>& users() const { return users_; }

  mutable os::Relaxed<uint16_t> mark;  // An observer may set it when the object is created.
  os::EventSource async_events;
  std::optional<Handle> listed;  // While the program may pass it to a call.

 protected:
  // Refuses its destruction for a use that no Hold shows. It has the control mutex.
  virtual void require_unused() {}
  // Takes the object out of use before it is destroyed. It has no lock, and may wait for peers.
  virtual void retire() {}
  virtual void await_acknowledgements();

 private:
  friend class Context;
  template <class T>
  friend class Hold;

  Context& owner_;
  Driver& driver_;
  Device& device_;
  std::list<const Object*> users_;
  std::list<std::unique_ptr<Object>>::iterator place_;
};

// One object's use of another, which cannot be destroyed meanwhile. May be null.
template <class T>
class Hold {
 public:
  Hold(const Object& user, T* held) : held_(held) {
    if (!held) return;
    if (&held->owner() != &user.owner()) refuse(EINVAL, {Reason::kForeignObject, "context"});
    place_ = held->users_.insert(held->users_.end(), &user);
  }
  ~Hold() {
    if (held_) held_->users_.erase(place_);
  }
  Hold(const Hold&) = delete;
  Hold& operator=(const Hold&) = delete;

  void swap(Hold& other) noexcept {
    std::swap(held_, other.held_);
    std::swap(place_, other.place_);
  }
  operator T*() const { return held_; }
  T* operator->() const { return held_; }

 private:
  T* held_;
  std::list<const Object*>::iterator place_;
};

// The `handle` field, of the structs that have one.
template <class Struct>
uint32_t handle_field(const Struct& visible) {
  if constexpr (requires { visible.handle; }) return visible.handle;
  return 0;
}

template <class T>
void list_handle(T& object) {
  const typename T::Struct* visible = nullptr;
  if constexpr (std::is_base_of_v<typename T::Struct, T>) {
    visible = &object;
  } else {
    visible = object.base();
  }
  object.listed.emplace(visible, T::kKind, handle_field(*visible));
}

// Programs find the slots of verbs_context from its end, and newer headers have more of them.
struct ContextHandle {
  static constexpr size_t kSize = 696;  // As in rdma-core 65.

  std::array<std::byte, std::max(kSize, sizeof(verbs_context) + 8) - sizeof(verbs_context)> newer;
  verbs_context verbs;
};

class Context : public ContextHandle {
 public:
  // How many forks lie between the first process and this one.
  static inline os::Relaxed<unsigned> generation;

  Context(Driver& running, Device& opened);
  ~Context();

  static Context& of(ibv_context* context) {
    constexpr size_t kOffset = offsetof(ContextHandle, verbs) + offsetof(verbs_context, context);
    return *static_cast<Context*>(
        reinterpret_cast<ContextHandle*>(reinterpret_cast<std::byte*>(context) - kOffset));
  }
  // The same for a control call, which refuses what is no open context. It may be inherited.
  static Context& known(ibv_context* context) {
    Handle::look_up(context, "context", EINVAL);
    return of(context);
  }
  ibv_context* handle() { return &verbs.context; }

  // True in a forked child, where all that the context refers to is gone.
  [[nodiscard]] bool inherited() const { return born_ != generation; }

  template <class T, class... Arguments>
  T& make(Arguments&&... arguments) {
    std::list<std::unique_ptr<Object>> node(1);
    const std::lock_guard lock(driver.control);
    node.front() = std::make_unique<T>(*this, std::forward<Arguments>(arguments)...);
    T& made = static_cast<T&>(*node.front());
    if constexpr (requires { T::kKind; }) {
      list_handle(made);
      driver.observers.tell(&Observer::created, made, T::kKind);
    }
    made.place_ = node.begin();
    objects_.splice(objects_.begin(), node);
    return made;
  }

  void destroy(Object& object);

  Driver& driver;
  Device& device;
  // Queues an asynchronous event for the program.
  void raise(os::EventSource& source, const ibv_async_event& event) {
    driver.observers.tell(&Observer::raised, event);
    events.push(source, event);
  }

  os::EventQueue<ibv_async_event> events;
  os::EventSource port_events;
  os::Published<Context*> older;  // In a list that is whole at any moment, for a forked child.

 private:
  unsigned born_ = generation;
  std::list<std::unique_ptr<Object>> objects_;  // Newest first.
  Handle listed_{handle(), "context"};
};

constexpr Fault kHasUsers{Reason::kInUse, "objects that use it"};
constexpr Fault kInherited{Reason::kParentsObject, "context"};

// The object behind a control call's argument, which may be inherited. Refuses with `error` what
// the kernel would not find: a stray pointer, or a struct whose handle or context has been changed.
template <class T>
T& known(typename T::Struct* pointer, int error = EINVAL) {
  const std::optional<uint32_t> number = Handle::look_up(pointer, T::kKind, error);
  if (!number) refuse(EINVAL, kInherited);
  T* object = nullptr;
  if constexpr (std::is_base_of_v<typename T::Struct, T>) {
    object = static_cast<T*>(pointer);
  } else {
    object = &T::of(pointer);
  }
  if (pointer->context != object->owner().handle() || handle_field(*pointer) != *number)
    refuse(error, {Reason::kOverwritten, T::kKind, reinterpret_cast<uintptr_t>(pointer)});
  return *object;
}

// The same for an argument that may be null.
template <class T>
T* known_or_null(typename T::Struct* pointer) {
  return pointer ? &known<T>(pointer) : nullptr;
}

}  // namespace hv::verbs
