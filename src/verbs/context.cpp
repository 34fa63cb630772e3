#include "verbs/context.hpp"

namespace hv::verbs {

Object::Object(Context& context, const char* its_kind)
    : kind(its_kind), owner_(context), driver_(context.driver), device_(context.device) {}

void Object::await_acknowledgements() {
  await_acknowledged(owner_.events, async_events, "asynchronous");
}

Context::Context(Driver& running, Device& opened)
    : ContextHandle{}, driver(running), device(opened) {
  verbs.sz = sizeof(ContextHandle);
  verbs.context.abi_compat = __VERBS_ABI_IS_EXTENDED;
  // There is no kernel to send commands to, but programs dup() cmd_fd before they try
  // ibv_import_device.
  verbs.context.cmd_fd = verbs.context.async_fd = events.fd();
  verbs.context.num_comp_vectors = kCompVectors;
  const std::lock_guard lock(driver.control);
  device.contexts.push_back(this);
}

Context::~Context() {
  driver.observers.tell(&Observer::closing, *this);
  // Destroys the remaining objects as the kernel does, without waiting for events to be
  // acknowledged. An object is nearly always newer than the objects that it uses, so a second pass
  // is rare.
  while (!objects_.empty()) {
    for (auto* place = objects_.first(); place;) {
      Object& object = std::exchange(place, place->next())->item;
      if (!object.users_.empty()) continue;
      object.retire();
      const std::lock_guard lock(driver.control);
      events.close(object.async_events);
      erase(object);
    }
  }
  const std::lock_guard lock(driver.control);
  device.contexts.remove(this);
}

void Context::erase(Object& object) {
  const std::unique_ptr<Object> owned(&object);
  objects_.erase(object.in_context_);
  // The call may yet be refused, as one is that undoes a half-made object.
  if (Call* call = Call::current; call && call->object == &object) call->object = nullptr;
}

void Context::destroy(Object& object) {
  if (Call* call = Call::current) call->object = &object;
  std::unique_lock lock(driver.control);
  if (!object.users_.empty()) refuse(EBUSY, kHasUsers);
  object.require_unused();
  lock.unlock();
  events.close(object.async_events);
  object.retire();
  object.await_acknowledgements();
  lock.lock();
  driver.observers.tell(&Observer::destroying, object);
  erase(object);
}

}  // namespace hv::verbs
