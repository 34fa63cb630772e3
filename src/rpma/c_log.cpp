// librpma.h: error codes, names and the log.
#include <syslog.h>

#include <cstdarg>

#include "rpma/c_layer.hpp"

namespace hostverbs::internal {
namespace {

std::array<std::atomic<int>, RPMA_LOG_THRESHOLD_MAX> thresholds{RPMA_LOG_LEVEL_WARNING,
                                                                RPMA_LOG_DISABLED};

std::atomic<int>* threshold_for(const rpma_log_threshold& which) {
  const auto index = static_cast<size_t>(number_of(which));
  return index < thresholds.size() ? &thresholds[index] : nullptr;
}

// No openlog, which would rename the program's own messages.
[[gnu::format(printf, 5, 6)]] void log_by_default(rpma_log_level level, const char* /*file*/,
                                                  int /*line*/, const char* function,
                                                  const char* format, ...) {
  constexpr std::array kPriorities{LOG_CRIT, LOG_ERR, LOG_WARNING, LOG_NOTICE, LOG_INFO, LOG_DEBUG};
  std::array<char, 1024> message;
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(message.data(), message.size(), format, arguments);
  va_end(arguments);
  syslog(LOG_LOCAL7 | kPriorities.at(level), "%s: %s", function, message.data());
  if (level <= thresholds[RPMA_LOG_THRESHOLD_AUX]) {
    fprintf(stderr, "%s: %s", function, message.data());
  }
}

std::atomic<rpma_log_function*> log_function{log_by_default};

int code_of(Errc kind) {
  switch (kind) {
    case Errc::kInvalid:
      return RPMA_E_INVAL;
    case Errc::kUnsupported:
      return RPMA_E_NOSUPP;
    case Errc::kNoMemory:
      return RPMA_E_NOMEM;
    case Errc::kSharedChannel:
      return RPMA_E_SHARED_CHANNEL;
    case Errc::kUnsharedChannel:
      return RPMA_E_NOT_SHARED_CHNL;
    default:
      return RPMA_E_PROVIDER;
  }
}

}  // namespace

void log(rpma_log_level level, const char* message, const ApiCall& caller) {
  if (level > thresholds[RPMA_LOG_THRESHOLD]) return;
  log_function.load()(level, caller.file, caller.line, caller.function, "%s\n", message);
}

[[gnu::noinline]] int report(const std::exception& error, const char* function, const char* file,
                             int line) {
  log(RPMA_LOG_LEVEL_ERROR, error.what(), {function, file, line});
  const auto* ours = dynamic_cast<const Error*>(&error);
  if (!ours) return dynamic_cast<const std::bad_alloc*>(&error) ? RPMA_E_NOMEM : RPMA_E_UNKNOWN;
  if (ours->cause()) errno = ours->cause().value();
  return code_of(ours->kind());
}

}  // namespace hostverbs::internal

using namespace hostverbs::internal;

int rpma_log_set_threshold(rpma_log_threshold threshold, rpma_log_level level) {
  std::atomic<int>* value = threshold_for(threshold);
  const int number = number_of(level);
  if (!value || number < RPMA_LOG_DISABLED || number > RPMA_LOG_LEVEL_DEBUG) return RPMA_E_INVAL;
  *value = number;
  return 0;
}

int rpma_log_get_threshold(rpma_log_threshold threshold, rpma_log_level* level) {
  return get(threshold_for(threshold), level,
             [](auto& value) { return static_cast<rpma_log_level>(value.load()); });
}

int rpma_log_set_function(rpma_log_function* function) {
  log_function = function ? function : log_by_default;
  return 0;
}

const char* rpma_err_2str(int ret) {
  switch (ret) {
    case 0:
      return "No error";
    case RPMA_E_NOSUPP:
      return "The device or the target cannot do this";
    case RPMA_E_PROVIDER:
      return "A call to verbs or librdmacm failed";
    case RPMA_E_NOMEM:
      return "Not enough memory";
    case RPMA_E_INVAL:
      return "An argument is wrong";
    case RPMA_E_NO_COMPLETION:
      return "There is no completion";
    case RPMA_E_NO_EVENT:
      return "There is no event";
    case RPMA_E_AGAIN:
      return "The queue is full; try again";
    case RPMA_E_SHARED_CHANNEL:
      return "The CQs share a channel";
    case RPMA_E_NOT_SHARED_CHNL:
      return "The CQs do not share a channel";
    default:
      return "An error of unknown kind";
  }
}

const char* rpma_utils_conn_event_2str(rpma_conn_event conn_event) {
  constexpr std::array kNames{"The connection is established", "The connection is closed",
                              "The connection is lost", "The connection was rejected",
                              "The other side is unreachable"};
  const auto index = static_cast<size_t>(number_of(conn_event));
  return index < kNames.size() ? kNames[index] : "No known event";
}
