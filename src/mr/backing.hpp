// Finds what is behind one of our shared mappings, in a form by which a peer can map it too.
#pragma once

#include "os/maps.hpp"

namespace hv::mr {

struct Backing {
  [[nodiscard]] bool reachable() const { return system_v || file; }

  bool system_v = false;  // The mapping's inode number is the segment's id.
  os::Fd file;            // O_PATH, so that closing it drops none of the program's POSIX locks.
  // Of `file`, as stat() gives it. Some file systems show another device for a mapping.
  dev_t device = 0;
  // No process can cut the file shorter than this.
  uint64_t least_size = 0;
};

// `vma` is a whole mapping, since /proc names it by its bounds.
bool is_system_v(const os::Vma& vma);
Backing find_backing(const os::Vma& vma);

// True for a regular file whose shared mappings are plain pages of memory: unlike a device's, a PCI
// resource's in sysfs, or those that a FUSE server, which may be stopped, has to supply.
bool is_plain_file(int fd);

// What Backing::least_size says, for a file that is open for reading.
uint64_t least_size_of(int fd);

// The device of the kernel's own tmpfs, which holds memfds and System V and shared anonymous memory
// unless they have huge pages. It has no size limit, so a fault there does not run out of space.
dev_t internal_tmpfs();

// For a private mapping. Truncating its file would take even the pages that it has written.
bool may_be_truncated(const os::Vma& vma);

}  // namespace hv::mr
