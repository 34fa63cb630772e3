// The three ways to flush, and the target's side of the third.
//
// A flush request is a send that holds its range in the form of an offer. The reply is an empty
// send whose immediate is an ibv_wc_status. A connection has one request in flight at a time.
#include <endian.h>
#include <linux/magic.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/statfs.h>
#include <unistd.h>

#include <cinttypes>
#include <cstdio>
#include <cstring>

#include "base/newer_verbs.hpp"
#include "rpma/link.hpp"

namespace hostverbs::internal {
namespace {

namespace newer = hv::newer;

// The name of a deleted file, or of anonymous shared memory, leads nowhere.
bool is_file_on_storage(const char* path) {
  struct stat file {};
  struct statfs system {};
  if (stat(path, &file) != 0 || !S_ISREG(file.st_mode) || statfs(path, &system) != 0) return false;
  const auto type = static_cast<uint32_t>(system.f_type);
  return type != TMPFS_MAGIC && type != RAMFS_MAGIC && type != HUGETLBFS_MAGIC;
}

// msync succeeds on any memory, but means something only on shared mappings of stored files.
bool msync_makes_durable(const RemoteSpan& range) {
  const std::unique_ptr<FILE, int (*)(FILE*)> maps(fopen("/proc/self/maps", "re"), fclose);
  uint64_t covered = range.address;
  std::array<char, 2 * PATH_MAX> line;
  while (maps && fgets(line.data(), line.size(), maps.get())) {
    uint64_t begin = 0;
    uint64_t end = 0;
    char sharing = 0;
    int name_at = 0;
    const int fields = sscanf(line.data(), "%" SCNx64 "-%" SCNx64 " %*3c%c %*s %*s %*s %n", &begin,
                              &end, &sharing, &name_at);
    if (fields != 3 || end <= covered) continue;
    char* name = &line[name_at];
    name[strcspn(name, "\n")] = 0;
    if (begin > covered || sharing != 's' || !is_file_on_storage(name)) return false;
    covered = end;
    if (covered - range.address >= range.size) return true;
  }
  return false;
}

bool contains(const RemoteSpan& whole, const RemoteSpan& part) {
  const uint64_t offset = part.address - whole.address;
  return part.key == whole.key && offset <= whole.size && part.size <= whole.size - offset;
}

// An adapter writes to pinned pages unseen by the kernel, and msync skips pages that look clean.
// A write fault marks them dirty, and changes no byte.
bool sync(const RemoteSpan& range) {
  const uint64_t lead = range.address % static_cast<uint64_t>(sysconf(_SC_PAGESIZE));
  void* start = reinterpret_cast<void*>(range.address - lead);
  const size_t size = lead + range.size;
  return madvise(start, size, MADV_POPULATE_WRITE) == 0 && msync(start, size, MS_SYNC) == 0;
}

}  // namespace

std::optional<FlushMethod> Link::flush_method(const RemoteSpan& range, Flush type) const {
  const bool persistent = type == Flush::kPersistent;
  if (!has(range.usage, persistent ? Usage::kFlushPersistent : Usage::kFlushVisible)) return {};
  const Usage native = persistent ? kNativeFlushPersistent : kNativeFlushVisible;
  if (has(native_verbs_, native) && has(range.usage, native)) return FlushMethod::kNative;
  if (!persistent || direct_write_to_pmem_) return FlushMethod::kRead;
  if (flush_requests_ == FlushRequests::kSend && has(range.usage, kAnswersFlushRequests)) {
    return FlushMethod::kRequest;
  }
  return {};
}

Posted Link::flush(const RemoteSpan& range, Flush type, Options options) {
  const auto method = flush_method(range, type);
  if (!method) {
    fail(Errc::kUnsupported,
         type == Flush::kVisible
             ? "the remote region lacks the usage for a visibility flush"
             : "a persistent flush needs that usage, and one of: the FLUSH verb at both ends, a "
               "target with direct write to persistent memory, or flush requests to a stored file");
  }
  const SendSlot slot = slot_for(Operation::kFlush, options);
  if (method == FlushMethod::kRequest) return request_flush(range, slot);
  if (method == FlushMethod::kNative) {
    const bool whole = range.size > INT32_MAX;  // The verb's length is a message's.
    return post_native(slot, 0, [&](ibv_qp_ex* qp) {
      newer::wr_flush(qp)(qp, range.key, range.address, whole ? 0 : range.size,
                          type == Flush::kVisible ? newer::kFlushGlobal : newer::kFlushPersistent,
                          whole ? newer::kFlushRegion : newer::kFlushRange);
    });
  }
  // Reading any one byte pushes all earlier writes ahead of it.
  ibv_sge sink = scratch_sge(&scratch_->sink, 1);
  ibv_send_wr read{.sg_list = &sink, .num_sge = range.size != 0, .opcode = IBV_WR_RDMA_READ};
  read.wr.rdma = {range.address, range.key};
  return post_send(slot, read);
}

ibv_sge Link::scratch_sge(const void* field, uint32_t size) const {
  return {reinterpret_cast<uintptr_t>(field), size, scratch_mr_->lkey};
}

void Link::expect_message() {
  ibv_sge sge = scratch_sge(&scratch_->request, sizeof(Offer));
  ibv_recv_wr receive{.sg_list = &sge, .num_sge = 1};
  ibv_recv_wr* refused = nullptr;
  check(ibv_post_recv(qp_, &receive, &refused), "ibv_post_recv");
}

Posted Link::request_flush(const RemoteSpan& range, SendSlot slot) {
  slot.awaits_reply = true;
  return post(slot, [&](uint64_t id, unsigned flags) {
    if (!expecting_) expect_message();
    expecting_ = true;
    scratch_->request = encode(range);
    ibv_sge sge = scratch_sge(&scratch_->request, sizeof(Offer));
    ibv_send_wr request{.sg_list = &sge, .num_sge = 1, .opcode = IBV_WR_SEND};
    const Posted result = submit(request, id, flags);
    if (result) expecting_ = false;
    return result;
  });
}

Offer Link::offer(const std::shared_ptr<Region>& region) {
  if (region->domain != domain_) fail(Errc::kInvalid, "the region belongs to another peer");
  RemoteSpan span = region->remote;
  if (flush_requests_ == FlushRequests::kAnswer && has(span.usage, Usage::kFlushPersistent) &&
      msync_makes_durable(span)) {
    span.usage = span.usage | kAnswersFlushRequests;
    const std::lock_guard held(offers_lock_);
    std::erase_if(offers_, [&](const auto& old) { return old.expired() || old.lock() == region; });
    offers_.emplace_back(region);
  }
  return encode(span);
}

ibv_wc_status Link::sync_offered(const ibv_wc& request) {
  if (request.opcode != IBV_WC_RECV || request.byte_len != sizeof(Offer)) {
    return IBV_WC_REM_INV_REQ_ERR;
  }
  const RemoteSpan range = decode(scratch_->request);
  std::unique_lock held(offers_lock_);
  const bool offered = std::any_of(offers_.begin(), offers_.end(), [&](const auto& offer) {
    const auto region = offer.lock();
    return region && contains(region->remote, range);
  });
  held.unlock();
  if (!offered) return IBV_WC_REM_ACCESS_ERR;
  return sync(range) ? IBV_WC_SUCCESS : IBV_WC_REM_OP_ERR;
}

// Each request has one event, which is taken last. So the descriptor stays readable while a reply
// waits for room, and a caller's event loop comes back for it.
void Link::answer_request() {
  ibv_wc request;
  // Arm before the poll, or a request that follows an empty wake-up could go unnoticed.
  if (!unsent_reply_) rcq_->arm();
  // A failed receive means that the connection is ending.
  if (!unsent_reply_ && rcq_->poll({&request, 1}, nullptr) == 1 &&
      request.status == IBV_WC_SUCCESS) {
    unsent_reply_ = sync_offered(request);
    expect_message();
  }
  if (unsent_reply_) {
    ibv_send_wr reply{.opcode = IBV_WR_SEND_WITH_IMM, .imm_data = htobe32(*unsent_reply_)};
    if (!post_send({}, reply)) return;
    unsent_reply_.reset();
  }
  rcq_->channel()->take_event();
}

}  // namespace hostverbs::internal

namespace hostverbs::rpma {

Posted Connection::flush(const RemoteSpan& range, Flush type, Options options) {
  return state().flush(range, type, options);
}

std::optional<FlushMethod> Connection::flush_method(const RemoteSpan& range, Flush type) const {
  return state().flush_method(range, type);
}

Offer Connection::offer(const LocalRegion& region) {
  return state().offer(internal::Access::share(region));
}

void Connection::apply(PeerConfig remote) {
  state().direct_write_to_pmem_ = remote.direct_write_to_pmem;
}

}  // namespace hostverbs::rpma
