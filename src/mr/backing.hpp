// Finds what is behind one of our shared mappings, in a form by which a peer can map it too.
#pragma once

#include "os/maps.hpp"

namespace hv::mr {

// The file or System V segment behind a shared mapping.
struct Backing {
  [[nodiscard]] bool reachable() const { return system_v || file; }

  bool system_v = false;  // The mapping's inode number is the segment's id.
  os::Fd file;            // O_PATH, so that closing it drops none of the program's POSIX locks.
  // The device of `file`, as stat() gives it. Some file systems show another device for a mapping.
  dev_t device = 0;
  // No process can cut the file shorter than this.
  uint64_t least_size = 0;
};

// For these two functions `vma` must be a whole mapping, since /proc names a mapping by its bounds.
bool is_system_v(const os::Vma& vma);
Backing find_backing(const os::Vma& vma);

// True for a regular file whose shared mappings are plain pages of memory: unlike a device's, a PCI
// resource's in sysfs, or those that a FUSE server, which may be stopped, has to supply.
bool is_plain_file(int fd);

// The value of Backing::least_size for a file that is open for reading.
uint64_t least_size_of(int fd);

// The device of the kernel's own tmpfs, which holds memfds and System V and shared anonymous memory
// unless they have huge pages. It has no size limit, so a fault there does not run out of space.
dev_t internal_tmpfs();

// Whether another process could truncate the file of a private mapping. That would take even the
// pages that this process has written.
bool may_be_truncated(const os::Vma& vma);

}  // namespace hv::mr
