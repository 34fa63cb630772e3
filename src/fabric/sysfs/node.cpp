#include "fabric/sysfs/node.hpp"

#include <algorithm>
#include <cerrno>

namespace hv::sysfs {
namespace {

// Linux's MAXSYMLINKS.
constexpr int kMostLinks = 40;

// `chain` starts at the root.
std::string path_of(const std::vector<Node>& chain) {
  std::string path;
  for (size_t depth = 1; depth < chain.size(); ++depth) path += '/' + chain[depth].name;
  return path;
}

}  // namespace

Resolved resolve(const Node& root, std::string_view path, bool follow) {
  std::vector<Node> chain{root};
  std::string rest(path);  // Empty, or it starts with a slash.
  bool differs = false;
  for (int links = 0; !rest.empty();) {
    if (!chain.back().entries) return {.error = ENOTDIR, .differs = true};
    const size_t begin = std::min(rest.find_first_not_of('/'), rest.size());
    const size_t end = std::min(rest.find('/', begin), rest.size());
    const std::string name = rest.substr(begin, end - begin);
    rest.erase(0, end);
    if (name == ".." && chain.size() > 1) chain.pop_back();
    if (name.empty() || name == "." || name == "..") continue;

    std::vector<Node> entries = chain.back().entries();
    const auto found = std::ranges::find(entries, name, &Node::name);
    if (found == entries.end()) {
      if (chain.back().kind != Node::Kind::kKernelFolder) return {.error = ENOENT, .differs = true};
      return {.path = path_of(chain).append("/").append(name).append(rest), .differs = differs};
    }
    differs |= found->kind != Node::Kind::kKernelFolder;
    if (found->kind != Node::Kind::kLink || (rest.empty() && !follow)) {
      chain.push_back(std::move(*found));
    } else if (++links > kMostLinks) {
      return {.error = ELOOP, .differs = true};
    } else {
      rest.insert(0, '/' + found->text().value_or(""));  // Like the kernel's, all are relative.
    }
  }
  return {
      .path = chain.size() > 1 ? path_of(chain) : "/", .node = chain.back(), .differs = differs};
}

}  // namespace hv::sysfs
