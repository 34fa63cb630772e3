#include "mr/imports.hpp"

#include <fcntl.h>
#include <sys/resource.h>
#include <sys/shm.h>
#include <sys/stat.h>

#include <cstdlib>

#include "os/format.hpp"
#include "os/in_library.hpp"
#include "os/memory_lock.hpp"
#include "os/own_descriptors.hpp"
#include "os/thread.hpp"

namespace hv::mr {
namespace {

// An ExportEntry, read once so that what was checked is what is used.
struct ExportCopy {
  explicit ExportCopy(const ExportEntry& entry)
      : pages{entry.begin, entry.end},
        offset(entry.offset),
        device(entry.device),
        inode(entry.inode),
        fd(entry.fd),
        writable(entry.writable != 0) {}

  [[nodiscard]] bool valid() const {
    constexpr uint64_t kLargest = uint64_t{1} << 62;
    return !pages.empty() && pages.end < kLargest && offset < kLargest &&
           (pages.begin | pages.end | offset) % os::page_size() == 0 &&
           (fd >= 0 || (fd == ExportEntry::kSystemV && inode <= INT32_MAX));
  }
  [[nodiscard]] uint64_t end_offset() const { return offset + pages.size(); }
  [[nodiscard]] int protection() const { return PROT_READ | (writable ? PROT_WRITE : 0); }

  os::Range pages;
  uint64_t offset;
  dev_t device;
  ino_t inode;
  int fd;
  bool writable;
};

// A System V id means the same segment only within one IPC namespace.
bool shares_ipc_namespace(pid_t process) {
  struct stat ours {};
  struct stat theirs {};
  return stat("/proc/thread-self/ns/ipc", &ours) == 0 &&
         stat(os::format("/proc/{}/ns/ipc", process).c_str(), &theirs) == 0 &&
         ours.st_dev == theirs.st_dev && ours.st_ino == theirs.st_ino;
}

}  // namespace

// One mapping's share of what the imports from all peers may take: a sixteenth of the process's
// mappings, and an eighth of its addresses. The totals are atomic, so it needs no lock.
class ImportQuota {
 public:
  // Relaxed, here and below: the two are only counts.
  explicit ImportQuota(uint64_t size) : size_(size) {
    const uint64_t bytes = bytes_.fetch_add(size, std::memory_order_relaxed) + size;
    const uint64_t mappings = mappings_.fetch_add(1, std::memory_order_relaxed) + 1;
    granted_ = std::max(size, bytes) <= most_bytes() && mappings <= most_mappings();
  }
  ~ImportQuota() {
    bytes_.fetch_sub(size_, std::memory_order_relaxed);
    mappings_.fetch_sub(1, std::memory_order_relaxed);
  }
  ImportQuota(const ImportQuota&) = delete;
  ImportQuota& operator=(const ImportQuota&) = delete;

  [[nodiscard]] bool granted() const { return granted_; }

 private:
  static uint64_t most_bytes() {
    rlimit limit{};
    getrlimit(RLIMIT_AS, &limit);
    return std::min<uint64_t>(limit.rlim_cur, uint64_t{1} << 47) / 8;
  }

  static uint64_t most_mappings() {
    constexpr uint64_t kKernelsDefault = 65530;
    std::array<char, 24> text{};
    const os::Fd setting =
        os::Fd::uninherited(open("/proc/sys/vm/max_map_count", O_RDONLY | O_CLOEXEC));
    const bool known = read(setting.get(), text.data(), text.size() - 1) > 0;
    return (known ? std::strtoull(text.data(), nullptr, 10) : kKernelsDefault) / 16;
  }

  // A forked child has none of the imports.
  [[gnu::constructor]] static void reset_in_children() {
    pthread_atfork(nullptr, nullptr, [] {
      bytes_.store(0, std::memory_order_relaxed);
      mappings_.store(0, std::memory_order_relaxed);
    });
  }

  static inline std::atomic<uint64_t> bytes_;
  static inline std::atomic<uint64_t> mappings_;

  uint64_t size_;
  bool granted_;
};

// Owns the mapping behind an Import. Its system calls bypass libc, so that no memory hook hears of
// them. The mutex of its Imports guards it.
class Imports::Mapped {
 public:
  static std::unique_ptr<Mapped> make(pid_t process, const ExportCopy& exported) {
    if (!exported.valid()) return nullptr;
    const os::NoCancel no_cancel;
    const os::InLibrary in_library;
    auto made = std::make_unique<Mapped>();
    exported.fd == ExportEntry::kSystemV ? made->attach(process, exported)
                                         : made->map_file(process, exported);
    Import& import = made->import;
    if (!import.first) return nullptr;
    import.pages = exported.pages;
    import.writable = exported.writable;
    // Huge pages and the files of a mounted file system can run out.
    import.may_fault |= exported.device != internal_tmpfs();
    if (import.may_fault) BusGuard::install();
    return made;
  }

  Mapped() = default;
  ~Mapped() {
    if (mapping_.empty()) return;
    os::SparseMappings sparse;
    sparse.remove(mapping_);
    os::raw::unmap(mapping_);  // This also detaches a System V segment.
  }
  Mapped(const Mapped&) = delete;
  Mapped& operator=(const Mapped&) = delete;

  Import import;

 private:
  void map_file(pid_t process, const ExportCopy& exported) {
    if (!quota_.emplace(exported.pages.size()).granted()) return;
    os::with_own_descriptors([&] {
      // O_PATH first: really opening a device or a FIFO would have side effects.
      const int path = open(os::format("/proc/{}/fd/{}", process, exported.fd).c_str(), O_PATH);
      struct stat file {};
      if (fstat(path, &file) != 0 || file.st_dev != exported.device ||
          file.st_ino != exported.inode || !is_plain_file(path)) {
        return;
      }
      // O_NONBLOCK: the holder of a lease on the file may be stopped.
      const int fd = open(os::format("/proc/thread-self/fd/{}", path).c_str(),
                          (exported.writable ? O_RDWR : O_RDONLY) | O_NONBLOCK);
      if (fd < 0) return;
      import.may_fault = exported.end_offset() > os::page_ceiling(least_size_of(fd));
      // Under mlockall a usable mapping would be filled at once, so it starts without access.
      const size_t size = exported.pages.size();
      if (adopt(os::raw::map({0, size}, PROT_NONE, MAP_SHARED | MAP_NORESERVE, fd, exported.offset),
                size) &&
          os::raw::protect(mapping_, exported.protection()) == 0) {
        import.first = static_cast<std::byte*>(mapping_.data());
      }
    });
  }

  void attach(pid_t process, const ExportCopy& exported) {
    const auto id = static_cast<int>(exported.inode);
    shmid_ds segment{};
    if (!shares_ipc_namespace(process) || shmctl(id, IPC_STAT, &segment) != 0 ||
        !quota_.emplace(segment.shm_segsz).granted()) {
      return;
    }
    const intptr_t start = syscall(SYS_shmat, id, nullptr, exported.writable ? 0 : SHM_RDONLY);
    if (start == -1) return;
    // Only the mapping shows the segment's size in whole pages, which may be huge ones.
    const std::optional<os::Vma> vma = os::Maps().next(start);
    if (!vma) {
      syscall(SYS_shmdt, start);
      return;
    }
    adopt(start, vma->range.size());
    if (vma->device == exported.device && exported.end_offset() <= mapping_.size()) {
      import.first = static_cast<std::byte*>(mapping_.data()) + exported.offset;
    }
  }

  bool adopt(intptr_t start, size_t size) {
    if (start == -1) return false;
    mapping_ = {static_cast<uintptr_t>(start), start + size};
    os::SparseMappings().add(mapping_);
    syscall(SYS_munlock, start, size);
    os::raw::advise(mapping_, MADV_DONTFORK);
    os::raw::advise(mapping_, MADV_DONTDUMP);
    return true;
  }

  std::optional<ImportQuota> quota_;
  os::Range mapping_;
};

Imports::Imports(pid_t process, const ExportTable& table) : process_(process), table_(table) {
  BusGuard::prepare();
}
Imports::~Imports() = default;

const Import* Imports::find(uint64_t id) noexcept {
  const uint32_t index = ExportTable::index_of(id);
  const ExportEntry& entry = table_.entries[index];
  // Acquire: the entry's other fields are valid once it has the id, and the caller's hazard pointer
  // keeps them so. Pairs with the store in Export's constructor.
  if (id == 0 || entry.id.load(std::memory_order_acquire) != id) return nullptr;
  const std::lock_guard lock(mutex_);
  try {
    Known& known = known_[index];
    if (known.id != id) {
      known = {id};  // An earlier export of this entry has been withdrawn.
      known.mapped = Mapped::make(process_, ExportCopy(entry));
    }
    if (!known.mapped) return nullptr;
    const Import& import = known.mapped->import;
    return !import.may_fault || import.is_safe() ? &import : nullptr;
  } catch (const std::bad_alloc&) {
    return nullptr;
  }
}

void Imports::sweep(const std::function<void()>& before_unmapping) {
  const std::lock_guard lock(mutex_);
  std::erase_if(known_, [&](const auto& item) {
    // Acquire: every access to a withdrawn export has ended. Pairs with Export's destructor.
    if (table_.entries[item.first].id.load(std::memory_order_acquire) == item.second.id)
      return false;
    if (before_unmapping) before_unmapping();
    return true;
  });
}

}  // namespace hv::mr
