// Finds the receive that each message used. No id travels with a message, so this goes by order.
#pragma once

#include <map>

#include "check/trace_record.hpp"
#include "trace_event_file.hpp"

namespace hv::cli {

// Takes the records in the order of time.
class Arrows {
 public:
  // `complete` says that the trace has lost no record.
  Arrows(TraceEventFile& file, bool complete) : file_(file), complete_(complete) {}

  void sent(const check::TraceRecord& send, const Mark& mark);
  // The send that was posted at `posted` is known to have reached nobody.
  void lost(const check::TraceRecord& send, uint64_t posted);
  void received(const check::TraceRecord& receive, const Mark& mark);

 private:
  // From one QP number to another.
  using Route = std::pair<uint32_t, uint32_t>;
  // The sends and receives of a route that are not yet joined, by time.
  struct Backlog {
    std::multimap<uint64_t, Mark> sends;
    std::vector<Mark> receives;
  };

  static Route route_of_send(const check::TraceRecord& send);
  void join_if_even(Backlog& backlog);

  TraceEventFile& file_;
  const bool complete_;
  // On RC both ends number the messages alike.
  std::map<std::pair<Route, uint32_t>, Mark> numbered_;
  // UC and UD may lose a message unseen, and an XRC SRQ gets only some of a QP's. Their sends and
  // receives are joined whenever there are as many of each, which shows that none went missing.
  std::map<Route, Backlog> backlogs_;
};

}  // namespace hv::cli
