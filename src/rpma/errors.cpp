#include <utility>

#include "rpma/owned.hpp"

namespace hostverbs::internal {
namespace {

thread_local Teardown* current_teardown = nullptr;

}  // namespace

[[gnu::noinline]] void fail_call(const char* call, int cause, Errc kind) {
  throw Error(kind, call, cause);
}

Teardown::Teardown() : outer_(std::exchange(current_teardown, this)) {}

Teardown::~Teardown() { current_teardown = outer_; }

void Teardown::note(int result, const char* call) {
  if (result == 0 || !current_teardown || current_teardown->call_) return;
  current_teardown->call_ = call;
  current_teardown->cause_ = cause_of(result);
}

void Teardown::throw_first() const {
  if (call_) fail_call(call_, cause_);
}

}  // namespace hostverbs::internal

namespace hostverbs::rpma {

Error::Error(Errc kind, const std::string& what, int cause)
    : std::runtime_error(cause != 0 ? what + ": " + std::generic_category().message(cause) : what),
      kind_(kind),
      cause_(cause) {}

Error::~Error() = default;

[[gnu::noinline]] void detail::fail(Errc kind, const char* what) { throw Error(kind, what); }

[[gnu::noinline]] void detail::fail_range(uint64_t offset, uint64_t length, uint64_t size) {
  throw Error(Errc::kInvalid, std::to_string(length) + " bytes at offset " +
                                  std::to_string(offset) + " do not fit in " +
                                  std::to_string(size));
}

void detail::release(std::shared_ptr<void> state) {
  const internal::Teardown teardown;
  state.reset();
  teardown.throw_first();
}

}  // namespace hostverbs::rpma
