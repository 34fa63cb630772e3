// A tree of files in memory, and the resolution of a path in it, as path_resolution(7) describes.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace hv::sysfs {

// A folder makes its entries, and a file its text, only when asked. So a look-up costs little, and
// reads live values. A tree is made for one call, and needs no lock.
struct Node {
  enum class Kind {
    kKernelFolder,  // A real folder, such as /sys/class. `entries` are those that we add to it.
    kFolder,
    kFile,
    kLink,
    kCharDevice,
  };

  std::string name;
  Kind kind = Kind::kFolder;
  std::function<std::vector<Node>()> entries;
  // A link's target, or a file's one line. Nothing for a file whose read fails with EINVAL.
  std::function<std::optional<std::string>()> text;
  dev_t device_number = 0;
  bool binary = false;  // The file has just `text`, with no line end behind it.
};

// Where a path leads.
struct Resolved {
  // True if the path ends at a node that the kernel lacks.
  [[nodiscard]] bool is_ours() const { return node && node->kind != Node::Kind::kKernelFolder; }

  int error = 0;
  // Absolute, and with none of the tree's links. Without a `node`, the kernel must resolve it.
  std::string path;
  std::optional<Node> node;
  // False if the kernel would have come to the same end, since the path met none of our nodes.
  bool differs = false;
};

// `path` is absolute. `follow` says whether to follow a link that is its last component.
Resolved resolve(const Node& root, std::string_view path, bool follow);

}  // namespace hv::sysfs
