#include "rpma/region.hpp"

#include <algorithm>

#include "base/newer_verbs.hpp"

namespace hostverbs::internal {
namespace {

namespace newer = hv::newer;

constexpr Usage kEveryUsage = static_cast<Usage>(0xff) | Usage::kAtomic;
constexpr Usage kEveryOffer = kEveryUsage | kNativeFlushVisible | kNativeFlushPersistent |
                              kNativeAtomicWrite | kAnswersFlushRequests;

// Only Usage::kAtomic's own bit, which means nothing alone.
constexpr auto kAtomicBit = static_cast<Usage>(1 << 8);

bool is_valid(Usage usage, Usage known) {
  const auto implies = [&](Usage a, Usage b) { return !has(usage, a) || has(usage, b); };
  return usage != Usage::kNone && has(known, usage) && implies(kAtomicBit, Usage::kAtomic) &&
         implies(kNativeFlushVisible, Usage::kFlushVisible) &&
         implies(kNativeFlushPersistent, Usage::kFlushPersistent) &&
         implies(kAnswersFlushRequests, Usage::kFlushPersistent) &&
         implies(kNativeAtomicWrite, Usage::kWriteDestination);
}

unsigned access_for(const Domain& domain, Usage usage) {
  unsigned access = 0;
  const auto allow = [&](Usage part, unsigned flags) { access |= has(usage, part) ? flags : 0; };
  allow(Usage::kReadSource, IBV_ACCESS_REMOTE_READ);
  allow(Usage::kReadDestination, domain.read_destination_access());
  allow(Usage::kWriteDestination, IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_LOCAL_WRITE);
  allow(Usage::kReceive, IBV_ACCESS_LOCAL_WRITE);
  allow(Usage::kAtomic, IBV_ACCESS_REMOTE_ATOMIC);
  // The other side may have no FLUSH verb, and then flushes by reading.
  allow(Usage::kFlushVisible, IBV_ACCESS_REMOTE_READ);
  allow(Usage::kFlushPersistent, IBV_ACCESS_REMOTE_READ);
  if (domain.can(newer::kDeviceFlushGlobal)) allow(Usage::kFlushVisible, newer::kAccessFlushGlobal);
  if (domain.can(newer::kDeviceFlushPersistent)) {
    allow(Usage::kFlushPersistent, newer::kAccessFlushPersistent);
  }
  return access;
}

// Changes `access` to what the device has granted.
Owned<ibv_mr> register_memory(const Domain& domain, std::span<std::byte> memory, bool durable,
                              unsigned& access) {
  for (;;) {
    Owned<ibv_mr> mr(ibv_reg_mr(domain.pd.get(), memory.data(), memory.size(), access));
    if (mr) return mr;
    const int cause = errno;
    // Linux pins no DAX file, and its newer versions no file that they write back.
    const bool unpinnable = cause == EOPNOTSUPP || (cause == EFAULT && durable);
    if (cause == EINVAL && (access & newer::kAccessFlushPersistent)) {
      access &= ~newer::kAccessFlushPersistent;  // The device cannot make this memory durable.
    } else if (unpinnable && !(access & IBV_ACCESS_ON_DEMAND) &&
               supports_on_demand_paging(domain.pd->context)) {
      access |= IBV_ACCESS_ON_DEMAND;
    } else {
      fail_call("ibv_reg_mr", cause);
    }
  }
}

RemoteSpan parse(std::span<const std::byte> bytes, size_t size) {
  if (bytes.size() < size) fail(Errc::kInvalid, "the region's description is too short");
  const RemoteSpan span = decode(bytes.first(size));
  if (span.size == 0 || span.size > ~span.address || !is_valid(span.usage, kEveryOffer)) {
    fail(Errc::kInvalid, "the region's description is garbled");
  }
  return span;
}

}  // namespace

Region::Region(std::shared_ptr<Domain> owner, std::span<std::byte> memory, Usage usage)
    : domain(std::move(owner)) {
  if (!memory.data() || memory.empty()) fail(Errc::kInvalid, "a region needs memory");
  if (!is_valid(usage, kEveryUsage)) fail(Errc::kInvalid, "the usage is empty or unknown");
  unsigned access = access_for(*domain, usage);
  mr = register_memory(*domain, memory, has(usage, Usage::kFlushPersistent), access);

  if (access & newer::kAccessFlushGlobal) usage = usage | kNativeFlushVisible;
  if (access & newer::kAccessFlushPersistent) usage = usage | kNativeFlushPersistent;
  if (has(usage, Usage::kWriteDestination) && domain->can(newer::kDeviceAtomicWrite)) {
    usage = usage | kNativeAtomicWrite;
  }
  remote = {reinterpret_cast<uintptr_t>(memory.data()), memory.size(), mr->rkey, usage};
}

[[gnu::noinline]] SgeList gather(Pieces pieces, Usage needed, std::span<ibv_sge> room) {
  size_t count = 0;
  uint64_t length = 0;
  for (const LocalSpan& piece : pieces.spans) {
    if (piece.size == 0) continue;
    if (count == room.size()) fail(Errc::kInvalid, "more pieces than max_pieces or the device's");
    room[count++] = sge_of(piece, needed, length);
    length += piece.size;
  }
  return {room.data(), static_cast<int>(count), length};
}

Offer encode(RemoteSpan span) {
  Offer bytes;
  size_t at = 0;
  const auto put = [&](uint64_t value, size_t width) {
    for (size_t i = 0; i < width; ++i) bytes[at++] = static_cast<std::byte>(value >> 8 * i);
  };
  put(span.address, 8);
  put(span.size, 8);
  put(span.key, 4);
  put(static_cast<uint16_t>(span.usage), 2);
  return bytes;
}

RemoteSpan decode(std::span<const std::byte> bytes) {
  const auto take = [&](size_t width) {
    uint64_t value = 0;
    for (size_t i = 0; i < width && !bytes.empty(); ++i, bytes = bytes.subspan(1)) {
      value |= std::to_integer<uint64_t>(bytes.front()) << 8 * i;
    }
    return value;
  };
  return {take(8), take(8), static_cast<uint32_t>(take(4)), static_cast<Usage>(take(2))};
}

}  // namespace hostverbs::internal

namespace hostverbs::rpma {

using namespace internal;

LocalRegion::LocalRegion(const Peer& peer, std::span<std::byte> memory, Usage usage) {
  state_ = std::make_shared<Region>(Access::share(peer), memory, usage);
  whole_ = {state_->remote.address, memory.size(), state_->mr->lkey, usage};
}

std::span<std::byte> LocalRegion::bytes() const {
  const LocalSpan whole = span();
  return {reinterpret_cast<std::byte*>(whole.address), whole.size};
}

Descriptor LocalRegion::descriptor() const {
  Descriptor bytes;
  std::copy_n(encode(state().remote).begin(), bytes.size(), bytes.begin());
  return bytes;
}

void LocalRegion::advise(size_t offset, size_t length, ibv_advise_mr_advice advice,
                         uint32_t flags) const {
  const LocalSpan range = span(offset, length);
  if (length > UINT32_MAX) fail(Errc::kInvalid, "advice covers less than 4 GiB");
  ibv_sge sge{range.address, static_cast<uint32_t>(length), range.key};
  const int cause = cause_of(ibv_advise_mr(state().domain->pd.get(), advice, flags, &sge, 1));
  if (cause == EOPNOTSUPP) fail_call("ibv_advise_mr", cause, Errc::kUnsupported);
  if (cause == EINVAL || cause == EFAULT) fail_call("ibv_advise_mr", cause, Errc::kInvalid);
  check(cause, "ibv_advise_mr");
}

RemoteRegion RemoteRegion::from_descriptor(std::span<const std::byte> bytes) {
  return RemoteRegion(parse(bytes, sizeof(Descriptor)));
}

RemoteRegion RemoteRegion::from_offer(std::span<const std::byte> bytes) {
  return RemoteRegion(parse(bytes, sizeof(Offer)));
}

std::array<std::byte, 1> PeerConfig::descriptor() const {
  return {static_cast<std::byte>(direct_write_to_pmem)};
}

PeerConfig PeerConfig::from_descriptor(std::span<const std::byte> bytes) {
  // A stray byte must not pass for a promise of durability.
  if (bytes.empty() || bytes[0] > std::byte{1}) {
    fail(Errc::kInvalid, "the peer's configuration is missing or garbled");
  }
  return {bytes[0] == std::byte{1}};
}

}  // namespace hostverbs::rpma
