// Built with AddressSanitizer, which refuses to start behind a preload unless it is told not to.
#include <cstdio>

int main() { return std::puts("started") < 0 ? 1 : 0; }
