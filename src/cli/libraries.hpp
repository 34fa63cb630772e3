// The libraries that make up the device, and where they are.
#pragma once

#include <array>
#include <filesystem>
#include <string_view>
#include <vector>

namespace hv::cli {

// The libraries to preload, in order. Each name without a version is an empty library that depends
// on the real one, and keeps a dlopen of that name from finding the system's library.
inline constexpr std::array kLibraryNames{
    std::string_view("libibverbs.so.1"),
    std::string_view("libibverbs.so"),
    std::string_view("librdmacm.so.1"),
    std::string_view("librdmacm.so"),
};

// The absolute paths of kLibraryNames, found from this executable's path. Throws Failure if a
// library cannot be preloaded, since the loader would only warn, and run the program without the
// device.
std::vector<std::filesystem::path> find_libraries();

// The path of a helper program, which lies beside the libraries. Throws Failure.
inline std::filesystem::path find_helper(std::string_view name) {
  return find_libraries().front().replace_filename(name);
}

}  // namespace hv::cli
