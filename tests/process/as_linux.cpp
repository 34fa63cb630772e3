// as_linux 5.4|5.10 COMMAND...: runs a command, such as ctest, as if on that kernel.
#include <cstdio>
#include <string_view>

#include "process/old_kernel.hpp"

int main(int count, char** arguments) try {
  const std::string_view version = count > 2 ? arguments[1] : "";
  if (version != "5.4" && version != "5.10") throw std::invalid_argument("5.4|5.10 COMMAND...");
  hv::test::imitate_linux_5(version == "5.4" ? 4 : 10);
  hv::test::require(execvp(arguments[2], arguments + 2) == 0, arguments[2]);
} catch (const std::exception& error) {
  std::fprintf(stderr, "as_linux: %s\n", error.what());
  return 2;
}
