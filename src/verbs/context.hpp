// An ibv_context, and the base class of the objects that are created through it.
#pragma once

#include <memory>

#include "os/event_queue.hpp"
#include "os/intrusive_list.hpp"
#include "verbs/driver.hpp"
#include "verbs/handle.hpp"

namespace hv::verbs {

class Context;

// The base of every verbs object. Constructors and destructors run under the control mutex, which
// also guards the list of users. A subclass that programs see declares its ibv_ struct as
// `Struct`, and its name in messages as `kKind`.
class Object {
 public:
  Object(Context& context, const char* its_kind);
  virtual ~Object() = default;
  Object(const Object&) = delete;
  Object& operator=(const Object&) = delete;

  [[nodiscard]] Context& owner() const { return owner_; }
  [[nodiscard]] Driver& driver() const { return driver_; }
  [[nodiscard]] Device& device() const { return device_; }

  using Users = os::IntrusiveList<const Object>;
  // The objects that hold this one, oldest first, and each once for every Hold.
  [[nodiscard]] const Users& users() const { return users_; }

  const char* const kind;
  mutable os::Relaxed<uint16_t> mark;  // An observer may set it when the object is created.
  os::EventSource async_events;
  std::optional<Handle> listed;  // Set while the program may pass the object to a verb.

 protected:
  // Refuses destruction for a use that no Hold counts. It runs under the control mutex.
  virtual void require_unused() {}
  // Takes the object out of use before it is destroyed. It runs with no lock held, and may wait for
  // peers.
  virtual void retire() {}
  virtual void await_acknowledgements();

 private:
  friend class Context;
  template <class T>
  friend class Hold;

  Context& owner_;
  Driver& driver_;
  Device& device_;
  Users users_;
  os::IntrusiveList<Object>::Hook in_context_{*this};
};

// A reference from one object to another, whose destruction gives EBUSY meanwhile. It may be null.
// The control mutex guards it.
template <class T>
class Hold {
 public:
  Hold(const Object& user, T* held) : in_users_(user) { reset(held); }
  ~Hold() { release(); }
  Hold(const Hold&) = delete;
  Hold& operator=(const Hold&) = delete;

  void reset(T* held) {
    if (held && &held->owner() != &in_users_.item.owner())
      refuse(EINVAL, {Reason::kForeignObject, "context"});
    release();
    held_ = held;
    if (held) held->users_.push_back(in_users_);
  }
  operator T*() const { return held_; }
  T* operator->() const { return held_; }

 private:
  void release() {
    if (held_) held_->users_.erase(in_users_);
  }

  T* held_ = nullptr;
  Object::Users::Hook in_users_;
};

// The `handle` field of an ibv_ struct, or 0 if the struct has none.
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

// Programs find the members of verbs_context at negative offsets from its end, and newer headers
// have more members. `newer` is zeroed room for those.
struct ContextHandle {
  static constexpr size_t kSize = 696;  // As in rdma-core 65.

  std::array<std::byte, std::max(kSize, sizeof(verbs_context) + 8) - sizeof(verbs_context)> newer;
  verbs_context verbs;
};

// One opening of a device. It owns the objects created through it, and its queue of asynchronous
// events. The control mutex guards the list of objects.
class Context : public ContextHandle {
 public:
  // Advances in a forked child, and when the driver is abandoned. Objects of an earlier generation
  // are unusable.
  static inline os::Relaxed<unsigned> generation;

  Context(Driver& running, Device& opened);
  ~Context();

  static Context& of(ibv_context* context) {
    constexpr size_t kOffset = offsetof(ContextHandle, verbs) + offsetof(verbs_context, context);
    return *static_cast<Context*>(
        reinterpret_cast<ContextHandle*>(reinterpret_cast<std::byte*>(context) - kOffset));
  }
  // As of(), but refuses a pointer that is not an open context. The context may be inherited.
  static Context& known(ibv_context* context) {
    Handle::look_up(context, "context", EINVAL);
    return of(context);
  }
  ibv_context* handle() { return &verbs.context; }

  // True in a forked child, where the context's driver no longer exists.
  [[nodiscard]] bool inherited() const { return born_ != generation; }

  template <class T, class... Arguments>
  T& make(Arguments&&... arguments) {
    const std::lock_guard lock(driver.control);
    auto made = std::make_unique<T>(*this, std::forward<Arguments>(arguments)...);
    if constexpr (requires { T::kKind; }) {
      list_handle(*made);
      driver.observers.tell(&Observer::created, *made);
    }
    objects_.push_front(made->in_context_);
    return *made.release();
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
  // The process's next older context. The list is valid at every instant, since a fork may copy it
  // at any.
  os::Published<Context*> older;

 private:
  // The caller holds the control mutex.
  void erase(Object& object);

  unsigned born_ = generation;
  os::IntrusiveList<Object> objects_;  // Newest first. The list owns them.
  Handle listed_{handle(), "context"};
};

constexpr Fault kHasUsers{Reason::kInUse, "objects that use it"};
constexpr Fault kHasWindows{Reason::kInUse, "windows"};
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

// As known(), for an argument that may be null.
template <class T>
T* known_or_null(typename T::Struct* pointer) {
  return pointer ? &known<T>(pointer) : nullptr;
}

}  // namespace hv::verbs
