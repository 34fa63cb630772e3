// The defaults that a sanitizer's runtime takes from this library, unless the program defines them.
#pragma GCC visibility push(default)

// ThreadSanitizer sees the library's calls of memcpy, free and close, but not the atomics that
// order them. This hides them all, as an adapter's accesses are hidden.
extern "C" const char* __tsan_default_suppressions() {
  return "called_from_lib:hostverbs/libibverbs.so.1\n";
}

// GCC's AddressSanitizer refuses to start behind a preloaded library. `hostverbs run` puts this
// option into ASAN_OPTIONS too, but a test may set that variable anew.
extern "C" const char* __asan_default_options() { return "verify_asan_link_order=0"; }

#pragma GCC visibility pop
