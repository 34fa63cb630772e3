// A library with a buffer of its own, for a test that closes it.
__attribute__((visibility("default"), aligned(8))) char plugin_buffer[256 << 10];
