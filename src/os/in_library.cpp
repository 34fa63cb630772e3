#include "os/in_library.hpp"

#include <unwind.h>

namespace hv::os {

bool has_interrupted_library() {
  struct Walk {
    int frames_left = 48;
    bool past_signal = false;
    bool found = false;
  } walk;
  const auto step = [](_Unwind_Context* context, void* data) {
    auto& [frames_left, past_signal, found] = *static_cast<Walk*>(data);
    int interrupted = 0;
    const auto* address = reinterpret_cast<const void*>(_Unwind_GetIPInfo(context, &interrupted));
    past_signal |= interrupted != 0;
    found = past_signal && is_ours(address);
    return found || --frames_left == 0 ? _URC_END_OF_STACK : _URC_NO_REASON;
  };
  _Unwind_Backtrace(step, &walk);
  return walk.found;
}

}  // namespace hv::os
