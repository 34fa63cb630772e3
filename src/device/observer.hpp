// Hears the reason for every failure. The successful path never looks at it.
#pragma once

#include <infiniband/verbs.h>

#include "os/atomic.hpp"
#include "os/fault.hpp"

namespace hv::device {

class Observer {
 public:
  virtual ~Observer() = default;
  virtual void refused(int error, const Fault& fault) = 0;
  // A request failed, or, with IBV_WC_SUCCESS, was dropped as UC and UD drop them.
  virtual void failed(uint32_t qpn, uint64_t wr_id, ibv_wc_status status, const Fault& fault) = 0;
};

inline os::Relaxed<Observer*> observer;

// Every errno that a verb gives passes through here.
[[gnu::cold]] inline int refused(int error, const Fault& fault) {
  if (Observer* watching = observer) watching->refused(error, fault);
  return error;
}

[[gnu::cold]] inline void failed(uint32_t qpn, uint64_t wr_id, uint8_t status, const Fault& fault) {
  if (Observer* watching = observer) {
    watching->failed(qpn, wr_id, static_cast<ibv_wc_status>(status), fault);
  }
}

}  // namespace hv::device
