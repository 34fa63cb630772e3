// The hooks through which the checker, chaos and faults watch the device and change what it does.
// An object has observers only if an option asks for them.
#pragma once

#include <array>
#include <memory>
#include <vector>

#include <algorithm>
#include <optional>
#include <utility>
#include "base/outcome.hpp"
#include "fabric/page.hpp"
#include "mr/regions.hpp"
#include "os/clock.hpp"
#include "os/event_queue.hpp"
#include "queue/completion_ring.hpp"
#include "queue/receive_queue.hpp"
#include "verbs/management.hpp"

struct rdma_cm_event;

namespace hv::verbs {

class Channel;
class Context;
class Cq;
class Device;
class Object;
class Qp;

// The verb that a thread is in, on its stack. Verbs may nest.
struct Call {
  explicit Call(const char* function) : name(function), outer(std::exchange(current, this)) {}
  ~Call() { current = outer; }
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;

  // Any other TLS model costs a call of __tls_get_addr for each look.
  [[gnu::tls_model("initial-exec")]] static inline thread_local Call* current = nullptr;

  const char* name;  // The name of our function.
  Call* outer;
  const Object* object = nullptr;  // What it destroys, or posts to.
  bool uncancellable = false;      // The thread is inside an os::NoCancel for the whole verb.
  // For ibv_modify_qp.
  Qp* qp = nullptr;
  std::optional<uint32_t> next_state;
  bool posts = false;     // The verb is posting send WRs.
  uint32_t accepted = 0;  // How many WRs of its list have been posted.
  uint16_t site = 0;      // The checker's name for the call's stack, once it has one.
};

// Hears of what goes wrong in calls, with or without an open device.
class CallObserver {
 public:
  virtual void refused(int error, const Fault& fault) = 0;
  // A call has waited for long on events that the program has not acknowledged. It keeps the result
  // until the wait ends.
  virtual std::shared_ptr<void> stuck(const char* kind, int events) = 0;
  // The program acknowledges `events` of an object that has only `fetched` unacknowledged ones.
  virtual void over_acknowledged(const Object&, const char* kind, unsigned events, int fetched) = 0;
  // The call destroys an object of which more events were acknowledged than fetched.
  virtual void destroyed_with_surplus(const char* kind, int surplus) = 0;
  virtual void connection_failed(const rdma_cm_event& event) = 0;

 protected:
  ~CallObserver() = default;
};

inline os::Relaxed<CallObserver*> call_observer;

// Every errno that a verb gives passes through here.
[[gnu::cold]] inline int refused(int error, const Fault& fault) {
  if (CallObserver* observer = call_observer) observer->refused(error, fault);
  return error;
}

constexpr os::Duration kLongWait = std::chrono::seconds(1);

// Every acknowledgement of an object's events passes through here.
inline void acknowledge(os::Acknowledgements& queue, os::EventSource& source, unsigned events,
                        const Object& object, const char* kind) {
  // The observer comes first, since the acknowledgement may let another thread destroy the object.
  if (CallObserver* observer = call_observer) [[unlikely]] {
    if (const int fetched = queue.unacknowledged(source); std::cmp_greater(events, fetched))
      observer->over_acknowledged(object, kind, events, fetched);
  }
  queue.acknowledge(source, events);
}

// Every wait for acknowledgements passes through here.
inline void await_acknowledged(os::Acknowledgements& queue, os::EventSource& source,
                               const char* kind) {
  std::shared_ptr<void> hang;
  if (CallObserver* observer = call_observer) {
    if (const int left = queue.unacknowledged_after(source, kLongWait); left > 0) {
      hang = observer->stuck(kind, left);
    } else if (left < 0) {
      observer->destroyed_with_surplus(kind, -left);
    }
  }
  queue.await_acknowledgements(source);
}

// Watches one QP. A send WR's `count` is its place among all that the send queue has had, from 1.
class QpObserver {
 public:
  virtual ~QpObserver() = default;

  // These are called under the send lock.
  virtual void posting(const ibv_send_wr&, uint32_t /*count*/) {}
  // The WR that was posted last has to wait. The observer may change the stored copy.
  virtual void queued(ibv_send_wr&) {}
  // Called before each try of a WR. Any outcome but kDone takes the place of the try.
  virtual Outcome admit(uint32_t /*count*/) { return {}; }
  // On the wire, before each part of a response goes into the oldest unfinished WR's buffers.
  virtual void placing() {}
  virtual void waits(uint32_t /*count*/, const Outcome&) {}
  // A UC or UD message was dropped, though its WR will report success.
  virtual void dropped(uint32_t /*count*/, const Fault&) {}
  // Called before the WR's CQE is written, if it has one.
  virtual void finished(uint32_t /*count*/, const Outcome&) {}
  virtual void send_refused(const ibv_send_wr&, int /*error*/, const Fault&) {}
  // A reset or the QP's destruction removes an unpolled CQE, or so many posted receives.
  virtual void discarded(const queue::Completion&) {}
  virtual void discarded_receives(uint32_t /*count*/) {}
  // The queues have been emptied, by a reset or for the QP's destruction.
  virtual void emptied(bool /*destroyed*/) {}
  // The QP is in the error state, by a failure or a call, and its WRs are about to be flushed.
  virtual void flushing() {}

  // These are called under the lock of the CQ concerned.
  virtual void received(const queue::Cqe&) {}
  virtual void polled(const queue::Completion&, ibv_wc&) {}

  // These are called under no lock of the QP's.
  virtual void modified(ibv_qp_state /*from*/, const ibv_qp_attr&) {}
  virtual void event_fetched(ibv_event_type) {}
  // A packet was refused or dropped, and no completion here will say so.
  virtual void rejected(const ibv_send_wr& /*as its headers tell*/, const Fault&) {}
};

// Watches one CQ. All methods but polling() and arming() are called under the CQ's lock.
class CqObserver {
 public:
  virtual ~CqObserver() = default;

  // An observer may keep the newest CQEs from the program for a while. It then raises the CQ's
  // events itself, with Cq::wake().
  [[nodiscard]] virtual bool withholds() const { return false; }
  [[nodiscard]] virtual uint32_t withheld() const { return 0; }
  virtual void release_all() {}
  // A CQE has been added while the CQ may be armed.
  virtual void event_due() {}
  // The CQ has taken in its peers' CQEs: for a poll, or else for a program that may sleep.
  virtual void absorbed(bool /*polling*/) {}
  // The CQE that has `place` others before it is being polled or purged.
  virtual void removing(uint32_t /*place*/) {}

  virtual void polling() {}
  virtual void polled(int /*completions*/) {}
  virtual void arming() {}
  virtual void armed() {}
  virtual void overran() {}
};

// What happens to a packet that has arrived.
struct Fate {
  unsigned copies = 1;
  os::Duration delay{};
  const Device* device = nullptr;  // Where the packet has arrived, if a device has that address.
};

// What `hostverbs link` has now set for a device's link.
struct LinkChange {
  const Device& device;
  std::optional<os::Address> peer;  // If set, `impairment` is only for the traffic with it.
  bool down;
  fabric::Impairment impairment;
};

// Watches a process's use of the device, and makes the observers of its QPs and CQs.
class Observer {
 public:
  virtual ~Observer() = default;

  // The two observe() methods and registered() are called under the control mutex.
  virtual std::unique_ptr<QpObserver> observe(Qp&) { return nullptr; }
  virtual std::unique_ptr<CqObserver> observe(Cq&) { return nullptr; }
  virtual void registered(const mr::Region&) {}
  virtual void deregistering(const mr::Region&) {}
  // The first two have the control mutex. The objects that end with their context get no call.
  virtual void created(const Object&) {}
  virtual void destroying(const Object&) {}
  virtual void closing(const Context&) {}

  // The background thread calls this, under the control mutex.
  virtual void link_changed(const LinkChange&) {}

  // Returns who gets the MADs in place of `next`. Called once, under the control mutex.
  virtual Management& intercept(Management& next) { return next; }

  // A receive WR is being posted. The observer may set a mark, which the WQE keeps.
  virtual void posting(const ibv_recv_wr&, uint16_t& /*mark*/) {}
  // Likewise, with the queue whose next WQE the WR takes. Both are called under that queue's lock.
  virtual void posting_to(const queue::ReceiveQueue&, const ibv_recv_wr&) {}
  // At the end of ibv_post_recv or ibv_post_srq_recv, with no lock.
  virtual void posted_receives() {}
  // An asynchronous event is being queued for the program.
  virtual void raised(const ibv_async_event&) {}
  // A thread is about to wait on a completion channel, and keeps the result for as long as it
  // waits.
  virtual std::shared_ptr<void> sleeping_on(Channel&) { return nullptr; }

  // These three come from the thread that receives packets.
  virtual void decide(Fate&) {}
  // Around a change that a peer makes to registered bytes.
  virtual void changing(os::Range) {}
  virtual void changed() {}

  // Before this process touches its own bytes for a request that has arrived at a QP. Unless the MR
  // has cautions, some such accesses get no call.
  virtual void accessing(uint32_t /*qpn*/, ibv_wr_opcode, const mr::Extent&, uint32_t /*length*/) {}
};

// The observers of one object. The list does not change once the object is in use.
template <class T>
class Observers {
 public:
  Observers() = default;
  // The last goes first, since an observer may use an earlier one.
  ~Observers() {
    while (!list_.empty()) list_.pop_back();
  }
  Observers(const Observers&) = delete;
  Observers& operator=(const Observers&) = delete;

  void add(std::unique_ptr<T> observer) {
    if (observer) list_.push_back(std::move(observer));
  }
  explicit operator bool() const { return !list_.empty(); }
  [[nodiscard]] auto begin() const { return list_.begin(); }
  [[nodiscard]] auto end() const { return list_.end(); }

  // The observer of that class, which must be among them.
  template <class Wanted>
  [[nodiscard]] Wanted& find() const {
    const auto is_wanted = [](const auto& one) { return dynamic_cast<Wanted*>(one.get()); };
    return static_cast<Wanted&>(**std::find_if(begin(), end(), is_wanted));
  }

  template <class Method, class... Arguments>
  void tell(Method method, Arguments&&... arguments) const {
    if (*this) [[unlikely]]
      tell_each(method, arguments...);
  }

 private:
  template <class Method, class... Arguments>
  [[gnu::noinline]] void tell_each(Method method, Arguments&... arguments) const {
    std::optional<os::NoCancel> no_cancel;
    if (!Call::current || !Call::current->uncancellable) no_cancel.emplace();
    for (const std::unique_ptr<T>& observer : list_) ((*observer).*method)(arguments...);
  }

  std::vector<std::unique_ptr<T>> list_;
};

}  // namespace hv::verbs
