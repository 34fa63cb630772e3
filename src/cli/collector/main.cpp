// hostverbs-check, the collector, shows findings and writes traces. That is not done in the
// program, since symbols and JSON are heavy work, and a program may crash or hang.
//
//   hostverbs-check CMD...   for `hostverbs run`: runs CMD, and serves all of its processes
//   hostverbs-check          for the library: serves one process, whose socket is stdin
#include "failure.hpp"
#include "supervisor.hpp"

int main(int argc, char** argv) {
  using namespace hv::cli;
  return exit_status_of([&] {
    return argc > 1 ? supervise({argv + 1, static_cast<size_t>(argc - 1)}) : serve_standard_input();
  });
}
