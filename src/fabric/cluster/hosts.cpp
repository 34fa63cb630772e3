#include "fabric/cluster/hosts.hpp"

#include <fcntl.h>
#include <sys/mount.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include <fstream>

#include "fabric/cluster/directory.hpp"
#include "fabric/cluster/network.hpp"

namespace hv::cluster {
namespace {

namespace fs = std::filesystem;

os::Fd open_handle(const std::string& path, int flags = O_RDONLY) {
  return os::Fd(require(open(path.c_str(), flags | O_CLOEXEC), "opening " + path));
}

void bind_mount(const std::string& source, const std::string& target) {
  require(mount(source.c_str(), target.c_str(), nullptr, MS_BIND | MS_REC, nullptr),
          "mounting over " + target);
}

// Mounts a proc or sysfs that shows this process's namespaces. In a user namespace, the kernel
// wants the new mount to have the access time and read-only flags of the old one.
void mount_afresh(const char* type, const std::string& target) {
  struct statvfs old {};
  require(statvfs(target.c_str(), &old), "examining " + target);
  unsigned long flags = MS_NOSUID | MS_NODEV | MS_NOEXEC;
  if ((old.f_flag & ST_RDONLY) != 0) flags |= MS_RDONLY;
  if ((old.f_flag & ST_NODIRATIME) != 0) flags |= MS_NODIRATIME;
  if ((old.f_flag & ST_NOATIME) != 0) flags |= MS_NOATIME;
  if ((old.f_flag & (ST_NOATIME | ST_RELATIME)) == 0) flags |= MS_STRICTATIME;
  require(mount(type, target.c_str(), type, flags, nullptr), "mounting " + target);
}

// /sys/class/net shows the interfaces of the namespace that mounted it. The cgroups are kept, since
// runtimes read their CPU and memory limits there.
void mount_sysfs() {
  const os::Fd cgroups(open("/sys/fs/cgroup", O_PATH | O_CLOEXEC));
  mount_afresh("sysfs", "/sys");
  if (cgroups) bind_mount(os::format("/proc/self/fd/{}", cgroups.get()), "/sys/fs/cgroup");
}

void write_file(const fs::path& path, const std::string& text) {
  std::ofstream file(path);
  require(file << text << std::flush ? 0 : -1, "writing " + path.string());
}

void replace_file(const fs::path& target, const std::string& text) {
  write_file(target.filename(), text);
  bind_mount(target.filename(), target);
}

// Makes /etc/hosts list the cluster, and be the only source of hosts' names. The machine's
// resolvers know nothing of the cluster, and would take its queries to the real network.
void set_up_names(Topology topology) {
  std::string hosts = "127.0.0.1 localhost\n::1 localhost\n";
  for (int network = 0; network <= topology.rails; ++network) {
    for (int host = 1; host <= topology.hosts; ++host) {
      hosts += os::format("{} {}\n", ip_address(host, network), address_name(host, network));
    }
  }
  replace_file("/etc/hosts", hosts);

  if (std::ifstream file("/etc/nsswitch.conf"); file) {
    std::string sources = "hosts: files\n";
    for (std::string line; std::getline(file, line);) {
      if (!line.starts_with("hosts")) sources += line + '\n';
    }
    replace_file("/etc/nsswitch.conf", sources);
  }
  // glibc asks nscd before it reads either file.
  constexpr const char* kNscdSocket = "/var/run/nscd/socket";
  if (access(kNscdSocket, F_OK) == 0) bind_mount("/dev/null", kNscdSocket);
}

void write_directory(Topology topology) {
  const fs::path directory = kDirectoryName;
  fs::create_directories(directory / "hosts");
  std::string names;
  for (int host = 1; host <= topology.hosts; ++host) names += host_name(host) + '\n';
  write_file(directory / "hostfile", names);

  std::string variables;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string_view variable = *entry;
    if (variable.starts_with("HOSTVERBS_")) (variables += variable) += '\0';
  }
  write_file(directory / "environment", variables);
}

// Lists this process's namespaces in the directory as those of `host`.
void record_host(Topology topology, int host, std::vector<os::Fd>& handles) {
  const fs::path directory = kDirectoryName;
  const std::string name = host_name(host);
  fs::create_directory(directory / "hosts" / name);
  for (const char* kind : kHostNamespaces) {
    handles.push_back(open_handle(os::format("/proc/self/ns/{}", kind)));
    fs::create_symlink(os::format("/proc/1/fd/{}", handles.back().get()),
                       directory / "hosts" / name / kind);
  }
  for (int network = 0; network <= topology.rails; ++network) {
    fs::create_symlink(name, directory / "hosts" / ip_address(host, network));
    if (network != 0) fs::create_symlink(name, directory / "hosts" / address_name(host, network));
  }
  fs::create_symlink(name, directory / fs::read_symlink("/proc/self/ns/uts"));
}

}  // namespace

std::vector<os::Fd> make_hosts(Topology topology) {
  mount_afresh("proc", "/proc");

  // A file can be bind-mounted only from a file system that is mounted, so the tmpfs borrows /sys.
  require(mount("hostverbs", "/sys", "tmpfs", MS_NOSUID | MS_NODEV, "mode=755"),
          "mounting a tmpfs");
  const os::Fd tmpfs = open_handle("/sys", O_PATH);
  require(fchdir(tmpfs.get()), "entering the tmpfs");
  set_up_names(topology);
  write_directory(topology);
  require(umount2("/sys", MNT_DETACH), "detaching the tmpfs");

  const Switch network(topology);
  const os::Fd own_network = open_handle("/proc/self/ns/net");
  const os::Fd own_mounts = open_handle("/proc/self/ns/mnt");
  std::vector<os::Fd> handles;
  for (int host = 1; host <= topology.hosts; ++host) {
    const std::string name = host_name(host);
    require(unshare(kHostCloneFlags), "making the namespaces of " + name);
    require(sethostname(name.data(), name.size()), "naming " + name);
    mount_sysfs();
    network.connect(host);
    record_host(topology, host, handles);
    require(setns(own_mounts.get(), CLONE_NEWNS), "leaving " + name);
    require(fchdir(tmpfs.get()), "returning to the tmpfs");
  }
  // The switch's namespace lasts because this process is in it.
  require(setns(own_network.get(), CLONE_NEWNET), "returning to the switch");
  return handles;
}

}  // namespace hv::cluster
