// Takes findings from the sockets of checked processes.
#pragma once

#include <list>

#include "log.hpp"

namespace hv::cli {

class Collector {
 public:
  // `listener` may be empty.
  Collector(Log& log, os::Fd listener) : log_(log), listener_(std::move(listener)) {}

  void add(os::Fd socket) { sources_.push_back({std::move(socket)}); }

  // Returns once `interrupt` can be read, or nobody is left who could send.
  void collect(int interrupt = -1);
  // Takes what has been sent. Processes that live on get an error, and start their own collector.
  void finish();

 private:
  struct Source {
    os::Fd socket;
    os::Fd tally;
    std::map<size_t, Log::Total*> totals;  // By their slots in the tally.
  };

  void accept_all();
  void read_all();
  bool read_from(Source& source);
  static void add_repeats(const Source& source);

  Log& log_;
  os::Fd listener_;
  bool out_of_descriptors_ = false;
  std::list<Source> sources_;
  std::string buffer_ = std::string(check::Finding::kLongest, '\0');
};

}  // namespace hv::cli
