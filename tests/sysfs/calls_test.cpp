// The sysfs tree, through each call of libc by which programs read it.
#include <dirent.h>
#include <fcntl.h>
#include <glob.h>
#include <gtest/gtest.h>
#include <sys/stat.h>

#include <filesystem>
#include <fstream>
#include <set>
#include <thread>

#include "support/peer.hpp"

// libibverbs exports ibv_read_sysfs_file, but declares it only to its providers.
extern "C" int ibv_read_sysfs_file(const char* folder, const char* file, char* text, size_t size);

#ifdef __x86_64__
// The glob of programs that were built for glibc before 2.27.
extern "C" int old_glob(const char* pattern, int flags, int (*on_error)(const char*, int), glob_t*);
asm(".symver old_glob, glob@GLIBC_2.2.5");
#endif

namespace hv::test {
namespace {

namespace fs = std::filesystem;
using Names = std::set<std::string>;

constexpr const char* kDevice = "/sys/class/infiniband/hostverbs0";
constexpr const char* kState = "/sys/class/infiniband/hostverbs0/ports/1/state";
constexpr const char* kPci = "/sys/devices/pci6876:01/6876:01:00.0";

std::string below(const char* folder, const std::string& path) { return folder + ('/' + path); }

std::string line_of(const std::string& path) {
  std::string line;
  std::getline(std::ifstream(path), line);
  return line;
}

// Reads the start of a file, and closes its descriptor.
std::string text_of(int fd) {
  std::string text(64, '\0');
  text.resize(std::max<ssize_t>(read(fd, text.data(), text.size()), 0));
  close(fd);
  return text;
}

Names names_in(const fs::path& folder) {
  Names names;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder))
    names.insert(entry.path().filename());
  return names;
}

int error_of(int result) { return result < 0 ? errno : 0; }

TEST(Files, AreReadByEveryCallThatOpens) {
  const std::string active = "4: ACTIVE\n";
  EXPECT_EQ(text_of(open(kState, O_RDONLY)), active);
  EXPECT_EQ(text_of(open64(kState, O_RDONLY)), active);
  EXPECT_EQ(text_of(openat(AT_FDCWD, kState, O_RDONLY)), active);
  for (const auto& [folder, path] : {std::pair{"/", kState + 1}, {kDevice, "ports/1/state"}}) {
    const int fd = open(folder, O_RDONLY | O_DIRECTORY);
    EXPECT_EQ(text_of(openat(fd, path, O_RDONLY)), active) << folder;
    close(fd);
  }
  FILE* stream = std::fopen(kState, "re");
  ASSERT_NE(stream, nullptr);
  EXPECT_EQ(text_of(dup(fileno(stream))), active);
  std::fclose(stream);
  EXPECT_EQ(line_of("//sys/class/./infiniband//hostverbs0/ports/../ports/1/state"), "4: ACTIVE");
}

TEST(Files, SayWhatTheVerbsSay) {
  const Endpoint self;
  ibv_device_attr device{};
  ASSERT_EQ(ibv_query_device(self.context, &device), 0);
  std::string guid = line_of(below(kDevice, "node_guid"));
  std::erase(guid, ':');
  EXPECT_EQ(std::stoull(guid, nullptr, 16), be64toh(device.node_guid));
  EXPECT_EQ(line_of(below(kDevice, "fw_ver")), device.fw_ver);
  EXPECT_EQ(line_of(below(kDevice, "ports/1/gids/0")), "0000:0000:0000:0000:0000:ffff:7f00:0001");
  EXPECT_EQ(line_of(below(kDevice, "ports/1/gid_attrs/types/0")), "RoCE v2");
  EXPECT_EQ(line_of(below(kDevice, "ports/1/gid_attrs/ndevs/0")), "lo");
  EXPECT_EQ(line_of(below(self.context->device->dev_path, "ibdev")), "hostverbs0");
  std::array<char, 16> text{};
  EXPECT_EQ(ibv_read_sysfs_file(self.context->device->ibdev_path, "node_type", text.data(), 16), 5);
  EXPECT_STREQ(text.data(), "1: CA");
}

TEST(Files, FailAsTheKernelsDo) {
  EXPECT_EQ(error_of(open(kState, O_WRONLY)), EACCES);
  EXPECT_EQ(error_of(open(kState, O_RDONLY | O_DIRECTORY)), ENOTDIR);
  EXPECT_EQ(error_of(open(below(kState, "x").c_str(), O_RDONLY)), ENOTDIR);
  EXPECT_EQ(error_of(open(kDevice, O_RDONLY | O_NOFOLLOW)), ELOOP);
  EXPECT_EQ(error_of(open(kDevice, O_RDWR)), EISDIR);
  EXPECT_EQ(error_of(open("/dev/infiniband/uverbs0", O_RDWR)), ENXIO);
  EXPECT_EQ(error_of(access(kState, W_OK)), EACCES);
  for (const char* absent : {"absent", "ports/2", "ports/1/gids/00", "ports/1/gids/32"})
    EXPECT_EQ(error_of(access(below(kDevice, absent).c_str(), F_OK)), ENOENT) << absent;

  const int unused = open(below(kDevice, "ports/1/gid_attrs/types/1").c_str(), O_RDONLY);
  char byte = 0;
  EXPECT_EQ(error_of(static_cast<int>(read(unused, &byte, 1))), EINVAL);
  close(unused);
}

TEST(Files, HaveOneStatusByPathAndByDescriptor) {
  for (const char* path : {kState, kDevice}) {
    struct stat named {};
    struct stat opened {};
    struct statx extended {};
    const int fd = open(path, O_RDONLY);
    ASSERT_EQ(stat(path, &named), 0);
    ASSERT_EQ(fstat(fd, &opened), 0);
    ASSERT_EQ(statx(fd, "", AT_EMPTY_PATH, STATX_BASIC_STATS, &extended), 0);
    close(fd);
    EXPECT_EQ(std::tie(named.st_dev, named.st_ino, named.st_mode),
              std::tie(opened.st_dev, opened.st_ino, opened.st_mode));
    EXPECT_EQ(extended.stx_ino, named.st_ino);
  }
  EXPECT_TRUE(fs::is_regular_file(kState));
  EXPECT_TRUE(fs::is_symlink(kDevice) && fs::is_directory(kDevice));
  EXPECT_TRUE(fs::is_character_file("/dev/infiniband/uverbs0"));
  EXPECT_EQ(access("/dev/infiniband/uverbs0", R_OK | W_OK), 0);
}

TEST(Links, LeadIntoAPciFunctionAndOutOfTheTree) {
  EXPECT_EQ(fs::read_symlink(kDevice),
            "../../devices/pci6876:01/6876:01:00.0/infiniband/hostverbs0");
  EXPECT_EQ(fs::canonical(below(kDevice, "../..")), kPci);
  EXPECT_EQ(fs::canonical(below(kDevice, "device")), kPci);
  EXPECT_EQ(fs::canonical("/sys/bus/pci/devices/6876:01:00.0"), kPci);
  EXPECT_EQ(line_of(below(kPci, "numa_node")), "0");
  EXPECT_EQ(fs::canonical(below(kDevice, "device/net/lo")), fs::canonical("/sys/class/net/lo"));
  EXPECT_EQ(line_of("/sys/class/infiniband/../net/lo/ifindex"), "1");
}

TEST(Folders, AreListedByEveryCall) {
  EXPECT_EQ(names_in("/sys/class/infiniband"), Names{"hostverbs0"});
  EXPECT_EQ(names_in("/dev/infiniband"), Names{"uverbs0"});
  EXPECT_TRUE(names_in("/sys/bus/pci/devices").contains("6876:01:00.0"));
  const Names classes = names_in("/sys/class");
  EXPECT_TRUE(classes.contains("infiniband") && classes.contains("net"));

  dirent** entries = nullptr;
  ASSERT_EQ(scandir(below(kDevice, "ports").c_str(), &entries, nullptr, alphasort), 3);
  EXPECT_STREQ(entries[2]->d_name, "1");
  EXPECT_EQ(entries[2]->d_type, DT_DIR);
  for (dirent* entry : std::span(entries, 3)) std::free(entry);
  std::free(entries);

  glob_t found{};
  ASSERT_EQ(glob("/sys/class/infini*d/*/ports/*/state", 0, nullptr, &found), 0);
  EXPECT_EQ(found.gl_pathc, 1U);
  EXPECT_STREQ(found.gl_pathv[0], kState);
  globfree(&found);
}

TEST(Folders, AreListedFromManyThreadsAndLeaveNothing) {
  const size_t descriptors = names_in("/proc/self/fd").size();
  std::vector<std::jthread> threads(4);
  for (std::jthread& thread : threads) {
    thread = std::jthread([] {
      for (int round = 0; round < 80; ++round) {
        EXPECT_EQ(names_in(below(kDevice, "ports")), Names{"1"});
        EXPECT_TRUE(names_in("/proc/self").contains("maps"));
      }
    });
  }
  threads.clear();
  EXPECT_EQ(names_in("/proc/self/fd").size(), descriptors);
}

TEST(Folders, CanBeWorkedIn) {
  ASSERT_EQ(chdir(below(kDevice, "ports/1").c_str()), 0);
  EXPECT_EQ(fs::current_path(), below(kPci, "infiniband/hostverbs0/ports/1"));
  EXPECT_EQ(line_of("state"), "4: ACTIVE");
  EXPECT_EQ(names_in(".."), Names{"1"});
  EXPECT_EQ(chdir("state"), -1);
  ASSERT_EQ(chdir("../../../../../.."), 0);
  EXPECT_EQ(fs::current_path(), "/sys/devices");
}

TEST(OtherPaths, KeepTheKernelsAnswers) {
  const char* volatile unmapped = reinterpret_cast<const char*>(8);
  EXPECT_EQ(error_of(access(unmapped, F_OK)), EFAULT);
  const fs::path folder = fs::temp_directory_path() / ("infiniband-" + std::to_string(getpid()));
  fs::create_directories(folder / "sys/class/infiniband");
  fs::current_path(folder);
  EXPECT_EQ(names_in("sys/class/infiniband"), Names{});
  const mode_t mask = umask(026);
  close(open("sys/class/infiniband/made", O_WRONLY | O_CREAT, 0666));
  umask(mask);
  EXPECT_EQ(fs::status("sys/class/infiniband/made").permissions(), fs::perms{0640});
  fs::remove_all(folder);
}

TEST(OtherPaths, AreReadAsLinksIntoTheirOwnBuffer) {
  const fs::path link = fs::temp_directory_path() / ("link-" + std::to_string(getpid()));
  // The slashes make the target cover all of the link's path in the buffer.
  const std::string target = std::string(link.native().size(), '/') + kDevice;
  fs::create_symlink(target, link);
  std::array<char, PATH_MAX> buffer{};
  link.native().copy(buffer.data(), buffer.size() - 1);
  const char* volatile path = buffer.data();
  EXPECT_EQ(readlink(path, buffer.data(), buffer.size() - 1), std::ssize(target));
  EXPECT_EQ(buffer.data(), target);
  fs::remove(link);
}

#ifdef __x86_64__
TEST(OtherPaths, AreMatchedByAnOldGlobWithNoLstat) {
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
  GTEST_SKIP() << "a sanitizer passes every version of glob on to the newest";
#endif
  glob_t found{};
  found.gl_stat = stat;
  ASSERT_EQ(old_glob("/proc/self", GLOB_ALTDIRFUNC, nullptr, &found), 0);
  globfree(&found);
}
#endif

TEST(Folders, AreOpenedAndEnteredWithACancellationPending) {
  const std::string port = below(kDevice, "ports/1");
  DIR* stream = nullptr;
  int entered = -1;
  std::thread([&] {
    pthread_cancel(pthread_self());
    stream = opendir(port.c_str());
    entered = chdir(port.c_str());
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, nullptr);
  }).join();
  EXPECT_EQ(entered, 0);
  ASSERT_NE(stream, nullptr);
  closedir(stream);
}

// Both ends are on one device, so each byte counts as sent and as received.
uint64_t bytes_counted(const char* counter) {
  return 4 * std::stoull(line_of(below(kDevice, "ports/1/counters/") + counter));
}

TEST(Counters, CountEachByteOnceInEachDirectionAndOutlastTheirQps) {
  // Without a network of its own, the test would count other tests' traffic too.
  if (geteuid() != 0) GTEST_SKIP() << "needs a network namespace";
  Endpoint self;
  Endpoint other;
  join(self, other);
  uint64_t moved = 0;
  for (const ibv_wr_opcode op :
       {IBV_WR_SEND, IBV_WR_RDMA_WRITE, IBV_WR_RDMA_WRITE_WITH_IMM, IBV_WR_RDMA_READ}) {
    // The second of each kind takes the fast path.
    for (int round = 0; round < 2; ++round) {
      const bool receives = op == IBV_WR_SEND || op == IBV_WR_RDMA_WRITE_WITH_IMM;
      if (receives) other.receive({});
      ASSERT_EQ(self.execute({.op = op, .length = 1000}), IBV_WC_SUCCESS);
      if (receives) other.next();
      moved += 1000;
    }
    EXPECT_EQ(bytes_counted("port_xmit_data"), moved) << op;
    EXPECT_EQ(bytes_counted("port_rcv_data"), moved) << op;
  }
  ASSERT_EQ(self.execute({.op = kWrite, .rkey = 1}), IBV_WC_REM_ACCESS_ERR);
  self.links.clear();
  other.links.clear();
  EXPECT_EQ(bytes_counted("port_xmit_data"), moved);
  EXPECT_EQ(line_of(below(kDevice, "ports/1/hw_counters/req_cqe_error")), "1");
}

}  // namespace
}  // namespace hv::test
