// ThreadSanitizer, in a program built with it, sees our calls of memcpy, free and close, but not
// the atomics that order them. This hides them all, as an adapter's accesses are hidden.
extern "C" [[gnu::visibility("default")]] const char* __tsan_default_suppressions() {
  return "called_from_lib:hostverbs/libibverbs.so.1\n";
}
