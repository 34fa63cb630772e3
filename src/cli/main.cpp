// The hostverbs command.
#include <fcntl.h>
#include <fmt/format.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <cstring>
#include <iostream>

#include "arguments.hpp"
#include "doctor.hpp"
#include "environment.hpp"
#include "failure.hpp"
#include "os/fd.hpp"
#include "os/settings.hpp"

namespace hv::cli {
namespace {

// Becoming the program is what passes on its streams, signals and exit status.
[[noreturn]] void become(std::span<char*> command) {
  execvp(command[0], command.data());
  const int error = errno;
  const std::string_view name = command[0];
  if (error == ENOENT && name.find('/') == std::string_view::npos) {
    throw Failure(Exit::kNotFound, fmt::format("cannot run {:?}: not found in PATH", name));
  }
  throw Failure(error == ENOENT ? Exit::kNotFound : Exit::kCannotRun,
                fmt::format("cannot run {:?}: {}", name, std::strerror(error)));
}

// The processes append to it.
void start_capture(const std::string& path) {
  const os::Fd file(open(path.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600));
  if (file) return;
  throw Failure(Exit::kUsage,
                fmt::format("--pcap: cannot write {:?}: {}", path, std::strerror(errno)));
}

int perform(const Arguments& arguments) {
  using Action = Arguments::Action;
  if (arguments.action == Action::kNone) return 0;

  // A bad inherited variable is reported here, once, and not by each program that opens the device.
  set_variables(arguments.settings);
  const auto settings = os::Settings::from_environment();
  if (arguments.action == Action::kDoctor) {
    return doctor(settings) ? 0 : static_cast<int>(Exit::kUnusable);
  }

  if (arguments.settings.contains("HOSTVERBS_PCAP") && !settings.pcap.empty())
    start_capture(settings.pcap);
  if (arguments.action == Action::kEnv) {
    std::cout << shell_exports(loader_variables()) + shell_exports(arguments.settings);
    return 0;
  }
  set_variables(loader_variables());
  become(arguments.command);
}

int report(const std::exception& error, Exit status) {
  std::cerr << fmt::format("hostverbs: {}\n", error.what());
  return static_cast<int>(status);
}

}  // namespace
}  // namespace hv::cli

int main(int argc, char** argv) {
  using namespace hv::cli;
  try {
    const int status = perform(parse_arguments({argv, static_cast<size_t>(argc)}));
    if (!std::cout.flush()) throw Failure(Exit::kInternal, "cannot write to standard output");
    return status;
  } catch (const Failure& error) {
    return report(error, error.status());
  } catch (const hv::os::BadSetting& error) {
    return report(error, Exit::kUsage);
  } catch (const std::exception& error) {
    return report(error, Exit::kInternal);
  }
}
