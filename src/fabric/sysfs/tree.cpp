#include "fabric/sysfs/tree.hpp"

#include <fcntl.h>
#include <net/if.h>
#include <sys/sysmacros.h>

#include <memory>

#include <endian.h>
#include <sys/syscall.h>
#include "fabric/mapped_page.hpp"
#include "fabric/sysfs/counters.hpp"
#include "os/format.hpp"
#include "verbs/device_attributes.hpp"
#include "verbs/port.hpp"

namespace hv::sysfs {
namespace {

using Nodes = std::vector<Node>;
using Kind = Node::Kind;

// The numbers that Linux gives /dev/infiniband/uverbs0.
constexpr unsigned kUverbsMajor = 231;
constexpr unsigned kFirstUverbsMinor = 192;

// One device, with all that its files are made from.
struct Adapter {
  Profile profile;
  std::shared_ptr<const std::vector<DeviceInfo>> all;
  uint32_t index;

  [[nodiscard]] const DeviceInfo& info() const { return (*all)[index]; }
  [[nodiscard]] std::string uverbs() const { return os::format("uverbs{}", index); }
  [[nodiscard]] dev_t number() const { return makedev(kUverbsMajor, kFirstUverbsMinor + index); }
};

Node folder(std::string name, Nodes entries, Kind kind = Kind::kFolder) {
  return {std::move(name), kind, [entries = std::move(entries)] { return entries; }};
}

Node folder(std::string name, Nodes (*entries)(const Adapter&), const Adapter& adapter) {
  return {std::move(name), Kind::kFolder, std::bind_front(entries, adapter)};
}

Node file(std::string name, std::optional<std::string> line) {
  return {std::move(name), Kind::kFile, nullptr, [line = std::move(line)] { return line; }};
}

// `target` is absolute, and the link is in a folder that is `depth` levels below the root.
Node link(std::string name, const std::string& target, size_t depth) {
  std::string relative;
  for (size_t level = 1; level < depth; ++level) relative += "../";
  relative += target.substr(sizeof "/sys");
  return {std::move(name), Kind::kLink, nullptr, [relative] { return relative; }};
}

// As in "fe80:0000:0000:0000".
std::string in_groups(std::span<const uint8_t> bytes) {
  std::string text;
  for (size_t at = 0; at < bytes.size(); at += 2)
    text += os::format("{}{:02x}{:02x}", at > 0 ? ":" : "", bytes[at], bytes[at + 1]);
  return text;
}

std::string guid_text(__be64 guid) {
  return in_groups(std::bit_cast<std::array<uint8_t, 8>>(guid));
}

std::optional<std::string> interface_name(unsigned interface) {
  std::array<char, IF_NAMESIZE> name{};
  return if_indextoname(interface, name.data()) ? std::optional(std::string(name.data()))
                                                : std::nullopt;
}

// What the device's NUMA node says, or nothing on a kernel without NUMA.
Node file_of_node(std::string name, const Adapter& adapter, const char* attribute) {
  const auto read = [node = adapter.info().numa_node, attribute] {
    const std::string path = os::format("/sys/devices/system/node/node{}/{}", node, attribute);
    const os::Fd fd(open(path.c_str(), O_RDONLY | O_CLOEXEC));
    std::string line(os::page_size(), '\0');  // No attribute is longer.
    const ssize_t size = ::read(fd.get(), line.data(), line.size());
    return size > 0 ? std::optional(line.substr(0, size - 1)) : std::nullopt;
  };
  return {std::move(name), Kind::kFile, nullptr, read};
}

// How often `hostverbs link` has changed the port's state in this run. An odd count means down.
uint32_t flaps_of(const DeviceInfo& info) {
  const std::optional<fabric::MappedPage> page = fabric::MappedPage::find();
  const fabric::PortRecord* port = page ? (*page)->port_for(info.address) : nullptr;
  return port ? uint32_t{port->flaps} : 0;
}

Node counter(const char* name, const Adapter& adapter, Counter which, uint64_t unit = 1) {
  return {name, Kind::kFile, nullptr,
          [=] { return std::to_string(read_counter(adapter.info(), which) / unit); }};
}

Nodes port_counters(const Adapter& adapter) {
  constexpr uint64_t kDataUnit = 4;  // InfiniBand counts data in 32-bit words.
  return {counter("port_xmit_data", adapter, Counter::kSentBytes, kDataUnit),
          counter("port_rcv_data", adapter, Counter::kReceivedBytes, kDataUnit),
          counter("port_xmit_discards", adapter, Counter::kDroppedSends),
          counter("port_rcv_errors", adapter, Counter::kDroppedPackets),
          file("link_downed", std::to_string((flaps_of(adapter.info()) + 1) / 2))};
}

// With the names that mlx5 gives them.
Nodes hw_counters(const Adapter& adapter) {
  return {counter("local_ack_timeout_err", adapter, Counter::kRetries),
          counter("rnr_nak_retry_err", adapter, Counter::kRnrRetries),
          counter("req_cqe_error", adapter, Counter::kSendErrors),
          counter("resp_cqe_error", adapter, Counter::kReceiveErrors)};
}

// A folder with one file for each index of the GID table. An unused index reads as `unused`.
Node gid_folder(const char* name, const Adapter& adapter,
                std::optional<std::string> (*line)(const Gid&),
                const std::optional<std::string>& unused = std::nullopt) {
  return {name, Kind::kFolder, [=] {
            Nodes files;
            for (const std::optional<Gid>& gid : adapter.info().gids) {
              files.push_back({std::to_string(files.size()), Kind::kFile, nullptr,
                               [=] { return gid ? line(*gid) : unused; }});
            }
            return files;
          }};
}

Nodes port_files(const Adapter& adapter) {
  using Line = std::optional<std::string>;
  const DeviceInfo& info = adapter.info();
  const verbs::HostNetwork host;
  const bool down = !info.interface_up || flaps_of(info) % 2 != 0;
  const ibv_port_attr port =
      verbs::Port(info, *adapter.all, adapter.profile, host).attributes(down);
  const bool ethernet = port.link_layer == IBV_LINK_LAYER_ETHERNET;
  const auto value = [](const Gid& gid) -> Line { return in_groups(gid.value.bytes); };
  const auto type = [](const Gid& gid) -> Line {
    return gid.type == IBV_GID_TYPE_ROCE_V2 ? "RoCE v2" : "IB/RoCE v1";
  };
  const auto netdev = [](const Gid& gid) { return interface_name(gid.interface); };
  return {file("state", os::format("{}: {}", int{port.state}, down ? "DOWN" : "ACTIVE")),
          file("phys_state", os::format("{}: {}", port.phys_state, down ? "Disabled" : "LinkUp")),
          file("rate", verbs::kPortRate),
          file("link_layer", ethernet ? "Ethernet" : "InfiniBand"),
          file("lid", os::format("{:#x}", port.lid)),
          file("lid_mask_count", std::to_string(port.lmc)),
          file("sm_lid", os::format("{:#x}", port.sm_lid)),
          file("sm_sl", std::to_string(port.sm_sl)),
          file("cap_mask", os::format("{:#010x}", port.port_cap_flags)),
          folder("pkeys", {file("0", os::format("{:#06x}", kDefaultPkey))}),
          gid_folder("gids", adapter, value, in_groups(os::Address().bytes)),
          folder("gid_attrs",
                 {gid_folder("types", adapter, type), gid_folder("ndevs", adapter, netdev)}),
          folder("counters", port_counters, adapter),
          folder("hw_counters", hw_counters, adapter)};
}

// The link from a class device, which is two levels below its PCI function, to that function.
Node device_link(const Adapter& adapter) {
  return {"device", Kind::kLink, nullptr,
          [adapter] { return "../../../" + adapter.info().pci_address; }};
}

// A PCI function's folder is /sys/devices/BUS/ADDRESS.
constexpr size_t kPciDepth = 4;

Nodes device_files(const Adapter& adapter) {
  const DeviceInfo& info = adapter.info();
  const ibv_device_attr attr = verbs::device_attributes(info, adapter.profile);
  return {file("node_type", adapter.profile.iwarp ? "4: RNIC" : "1: CA"),
          file("node_guid", guid_text(attr.node_guid)),
          file("sys_image_guid", guid_text(attr.sys_image_guid)),
          file("node_desc", "hostverbs " + info.name),
          file("fw_ver", attr.fw_ver),
          file("hca_type", "hostverbs"),
          file("hw_rev", os::format("{:#x}", attr.hw_ver)),
          file("uevent", "NAME=" + info.name),
          device_link(adapter),
          link("subsystem", "/sys/class/infiniband", kPciDepth + 2),
          folder("ports", {folder(std::to_string(kPort), port_files, adapter)})};
}

Nodes uverbs_files(const Adapter& adapter) {
  return {file("ibdev", adapter.info().name), file("abi_version", "1"),
          file("dev", os::format("{}:{}", major(adapter.number()), minor(adapter.number()))),
          device_link(adapter), link("subsystem", "/sys/class/infiniband_verbs", kPciDepth + 2)};
}

// The interface of the device's first GID, as a link to that interface's real folder.
Nodes net_files(const Adapter& adapter) {
  for (const std::optional<Gid>& gid : adapter.info().gids) {
    if (const auto name = gid ? interface_name(gid->interface) : std::nullopt)
      return {link(*name, "/sys/class/net/" + *name, kPciDepth + 1)};
  }
  return {};
}

// The header of a PCI function's configuration space, with no BAR and no capability.
Node config_space(uint16_t vendor, uint16_t device, uint32_t class_code) {
  const uint32_t ids = uint32_t{device} << 16 | vendor;
  std::array<uint32_t, 64> words{};
  words[0] = words[11] = htole32(ids);  // The second is the subsystem's.
  words[2] = htole32(class_code << 8);
  Node node =
      file("config", std::string(reinterpret_cast<const char*>(words.data()), sizeof words));
  node.binary = true;
  return node;
}

// The start, end and flags of each of a function's 13 resources. None is in use.
std::string no_resources() {
  const std::vector<std::string> lines(13, os::format("{0:#018x} {0:#018x} {0:#018x}", 0));
  return os::format("{}", fmt::join(lines, "\n"));
}

Nodes pci_files(const Adapter& adapter) {
  const DeviceInfo& info = adapter.info();
  const ibv_device_attr attr = verbs::device_attributes(info, adapter.profile);
  const std::string vendor = os::format("{:#06x}", attr.vendor_id & 0xffff);
  const std::string device = os::format("{:#06x}", attr.vendor_part_id);
  // Sixteen lanes of PCIe 4.0 carry more than the port's rate, so no program takes them as a limit.
  const std::string speed = "16.0 GT/s PCIe";
  const std::string width = "16";
  const uint32_t class_code = info.lid != 0 ? 0x020700 : 0x020000;  // InfiniBand, or Ethernet.
  return {file("vendor", vendor),
          file("device", device),
          file("subsystem_vendor", vendor),
          file("subsystem_device", device),
          file("revision", "0x00"),
          file("class", os::format("{:#08x}", class_code)),
          config_space(static_cast<uint16_t>(attr.vendor_id),
                       static_cast<uint16_t>(attr.vendor_part_id), class_code),
          file("resource", no_resources()),
          file("irq", "0"),
          file("uevent", "PCI_SLOT_NAME=" + info.pci_address),
          file("numa_node", std::to_string(info.numa_node)),
          file_of_node("local_cpus", adapter, "cpumap"),
          file_of_node("local_cpulist", adapter, "cpulist"),
          file("max_link_speed", speed),
          file("max_link_width", width),
          file("current_link_speed", speed),
          file("current_link_width", width),
          link("subsystem", "/sys/bus/pci", kPciDepth),
          folder("net", net_files, adapter),
          folder("infiniband", {folder(info.name, device_files, adapter)}),
          folder("infiniband_verbs", {folder(adapter.uverbs(), uverbs_files, adapter)})};
}

Node kernel_folder(std::string name, Nodes entries) {
  return folder(std::move(name), std::move(entries), Kind::kKernelFolder);
}

}  // namespace

bool may_enter_tree(std::string_view path) {
  static_assert(kPciDomain == 0x6876);
  return path.find("infiniband") != std::string_view::npos ||
         path.find("6876:") != std::string_view::npos || path.ends_with("bus/pci/devices") ||
         path.ends_with("bus/pci/devices/");
}

Node make_tree(const Settings& settings, const Profile& profile) {
  const auto all =
      std::make_shared<const std::vector<DeviceInfo>>(describe_devices(settings, profile));
  constexpr size_t kClassDepth = 3;  // As /sys/class/infiniband.
  Nodes devices;
  Nodes uverbs{file("abi_version", "6")};
  Nodes character_devices;
  Nodes pci_roots;
  Nodes pci_links;
  for (const DeviceInfo& info : *all) {
    const Adapter adapter{profile, all, info.index};
    const std::string& pci = info.pci_path;
    devices.push_back(link(info.name, pci + "/infiniband/" + info.name, kClassDepth));
    uverbs.push_back(
        link(adapter.uverbs(), pci + "/infiniband_verbs/" + adapter.uverbs(), kClassDepth));
    character_devices.push_back(
        {.name = adapter.uverbs(), .kind = Kind::kCharDevice, .device_number = adapter.number()});
    const std::string bus = pci.substr(0, pci.rfind('/'));
    pci_roots.push_back(
        folder(bus.substr(bus.rfind('/') + 1), {folder(info.pci_address, pci_files, adapter)}));
    pci_links.push_back(link(info.pci_address, pci, kClassDepth + 1));
  }
  const Node classes =
      kernel_folder("class", {folder("infiniband", devices), folder("infiniband_verbs", uverbs)});
  // MPICH looks up an adapter's PCI address in hwloc, and crashes if a scan of the bus lacks it. So
  // a machine without PCI gets a bus. The system call bypasses the wrapper that called us.
  const bool has_pci = syscall(SYS_faccessat, AT_FDCWD, "/sys/bus/pci/devices", F_OK) == 0;
  const Kind kind = has_pci ? Kind::kKernelFolder : Kind::kFolder;
  const Node buses =
      kernel_folder("bus", {folder("pci", {folder("devices", pci_links, kind)}, kind)});
  return kernel_folder("",
                       {kernel_folder("sys", {classes, buses, kernel_folder("devices", pci_roots)}),
                        kernel_folder("dev", {folder("infiniband", character_devices)})});
}

}  // namespace hv::sysfs
