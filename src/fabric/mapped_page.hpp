// Making a run's Page, and finding it again.
//
// The page is a memfd, so it lasts for just as long as a process holds it. `hostverbs run` leaves
// its command an O_PATH descriptor, which gives no access to a child that becomes another user, and
// names that in a variable. A process whose copy has been closed opens another's through /proc.
#pragma once

#include <sys/types.h>

#include <optional>
#include <string>

#include "base/settings.hpp"
#include "fabric/page.hpp"
#include "os/fd.hpp"
#include "os/mapping.hpp"

namespace hv::fabric {

// "DESCRIPTOR:INODE".
constexpr const char* kPageVariable = "HOSTVERBS_FABRIC";
// The memfd's name. Change its number with any structure in the page.
constexpr const char* kPageName = "hostverbs-fabric-1";

// A descriptor of a Page, and its mapping. A forked child has neither, and must not destroy this.
class MappedPage {
 public:
  // Excludes the page's other writers, in all processes. A writer's death releases it.
  class Lock {
   public:
    explicit Lock(const MappedPage& page);
    ~Lock();
    Lock(const Lock&) = delete;
    Lock& operator=(const Lock&) = delete;

   private:
    int fd_;
  };

  // An empty page. Throws os::Error.
  static MappedPage create();
  // The page of the run that started this process. Without a run, the page that this process has
  // from find_or_create(), while that lasts. Map it anew for each use: that also works after fork.
  static std::optional<MappedPage> find();
  // Throws os::Error.
  static MappedPage find_or_create();
  // These two give nothing unless the file is a page of our own user. `link` is in /proc/PID/fd.
  static std::optional<MappedPage> open(const std::string& link);
  static std::optional<MappedPage> adopt(os::Fd file);

  Page& operator*() const { return *reinterpret_cast<Page*>(mapping_.data()); }
  Page* operator->() const { return &**this; }
  [[nodiscard]] int fd() const { return file_.get(); }
  // For a reader, which needs only the mapping.
  void close_descriptor() { file_ = {}; }
  // The same for all mappings of one page.
  [[nodiscard]] ino_t identity() const { return inode_; }
  [[nodiscard]] bool is_in(const os::Fd& file) const;

  // Lists a device, unless its address is listed already. An unspecified address stands for all of
  // the host's. Throws os::Error if the table is full.
  PortRecord& add_port(std::string_view name, const os::Address& address) const;
  // Does that for each device that the settings ask for, in the order of the device list.
  std::vector<PortRecord*> add_ports(const Settings& settings) const;

  // Makes this the page of the programs that this process executes, and of their descendants: it
  // sets kPageVariable, and leaves a descriptor open. Does nothing without /proc.
  void pass_on() const;

 private:
  MappedPage(os::Fd file, os::Mapping mapping, ino_t inode)
      : file_(std::move(file)), mapping_(std::move(mapping)), inode_(inode) {}

  os::Fd file_;
  os::Mapping mapping_;
  ino_t inode_;
};

// For `hostverbs run`: gives the command a page that lists its devices, which is that of an
// enclosing run if there is one. If this fails, each process makes its own.
void start_run(const Settings& settings);

// Closes the descriptor that pass_on() has left, so that `hostverbs link` no longer counts this
// process as one of the run's.
void leave_run();

}  // namespace hv::fabric
