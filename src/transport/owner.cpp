#include "transport/owner.hpp"

#include "mr/system_copy.hpp"
#include "verbs/cq.hpp"

namespace hv::transport {

using shm::QpStatistics;
using verbs::WakeUp;

namespace {

// call_by_id() and call_by_file() each make one system call, whose iovecs are in the hazard record,
// where the owner can empty them. They return how many bytes have moved, or minus an errno.
std::optional<ssize_t> call_by_id(const Peer::Side& side, const MrAccess& access,
                                  const Pieces& pieces, shm::Hazard& hazard) {
  mr::LocalIovecs<shm::kMaxPieces> ours;
  size_t count = 0;
  for (const Piece& piece : pieces.left()) {
    hazard.iovecs()[count++] = {access.extent_of(piece).data(), piece.length};
    ours.add(piece.local, piece.length);
  }
  if (!hazard.begin(shm::Touch::kSystemCall)) return -ECANCELED;
  const auto moved =
      mr::copy_by_id(side.thread, side.shared.alive, access.opcode != IBV_WR_RDMA_READ, ours.all(),
                     std::span(hazard.iovecs()).first(count));
  hazard.end();
  return moved;
}

ssize_t call_by_file(const mr::MemoryFile& file, const MrAccess& access, const Piece& piece,
                     shm::Hazard& hazard) {
  mr::LocalIovecs<1> ours;
  ours.add(piece.local, piece.length);
  std::ranges::copy(ours.all(), hazard.iovecs().begin());
  if (!hazard.begin(shm::Touch::kSystemCall)) return -ECANCELED;
  const ssize_t moved = file.copy(access.opcode != IBV_WR_RDMA_READ,
                                  std::span(hazard.iovecs()).first(ours.all().size()),
                                  access.extent_of(piece).address);
  hazard.end();
  return moved;
}

}  // namespace

[[gnu::noinline]] void Owner::notify(WakeUp wake_up) const {
  if (peer_) return peer_->notify(wake_up);
  // Waking a sleeper need not wait for the background thread, unless the CQ has overrun.
  if (wake_up.kind != WakeUp::Kind::kCq || !at_hand_ || !at_hand_->attend())
    driver_.background.defer(wake_up);
}

[[gnu::noinline]] void Owner::wake(queue::CqRing& cq, queue::CqRing::Place place,
                                   bool solicited) const {
  const os::InLibrary in_library;
  std::shared_ptr<const os::Fd> eventfd;
  cq.wake(
      place, solicited, [&] { return peer_ && (eventfd = peer_->channel(cq.channel())); },
      [&](unsigned bit) {
        os::add_to_eventfd(*eventfd, uint64_t{1} << bit % verbs::Channel::kBits);
      },
      [&] {
        notify({WakeUp::Kind::kCq, cq.cq()});
      });
}

const mr::Import* Owner::import_of(const mr::KeyEntry& region, bool write) const {
  const mr::Import* import = peer_->side().imports.find(region.export_id);
  return import && (import->writable || !write) ? import : nullptr;
}

[[gnu::noinline]] int Owner::transfer(const MrAccess& access, Pieces& pieces, shm::Hazard& hazard,
                                      QpStatistics& statistics) const {
  if (is_this_process())
    return statistics.note(QpStatistics::kMapped), in_own_memory(access, pieces);
  if (access.region->export_id != 0) {
    if (const int error = by_mapping(access, pieces, hazard)) return error;
    if (pieces.empty()) return statistics.note(QpStatistics::kMapped), 0;
  }

  Peer::Side& side = peer_->side();
  uint32_t cautions = 0;
  uint32_t longest = 0;
  for (const Piece& piece : pieces.left()) {
    cautions |= access.extent_of(piece).cautions(piece.length);
    longest = std::max(longest, piece.length);
  }
  // The ring is required for an atomic on private memory, which only the owner can make, and for
  // pages that the owner has moved or unmapped, of which only it knows, or checks with a sanitizer.
  // A copy through the memory file would overwrite even read-only pages that have replaced an MR's.
  const uint32_t need_owner = mr::KeyEntry::kIrregular | mr::KeyEntry::kOwnerOnly |
                              (side.memory_file ? mr::KeyEntry::kMayVanish : 0);
  const bool stepped = side.stepped;
  if (stepped) side.stepped = false;
  const bool required =
      is_one_instruction(access.opcode) || (cautions & need_owner) || side.refuses_calls || stepped;
  // The ring gains nothing on pages with cautions, which cost the owner a system call of its own,
  // nor for a long read, which would be two copies in a row.
  const bool is_long = longest > shm::RequestRing::kLongestRequest;
  const bool optional =
      !required && cautions == 0 && (!is_long || access.opcode != IBV_WR_RDMA_READ);
  // Long sends are timed both ways. Long writes are not, since the target's serving thread would
  // stop spinning while the system call is being tried.
  const bool compares = optional && is_long && access.opcode == IBV_WR_SEND;
  const auto timed = [&](bool by_ring, auto move) {
    if (!compares) return move();
    uint32_t bytes = 0;
    for (const Piece& piece : pieces.left()) bytes += piece.length;
    const os::Instant start = os::Clock::now();
    const int error = move();
    if (pieces.empty() && bytes > shm::RequestRing::kLongestRequest)
      side.long_sends.note(by_ring, os::Clock::now() - start, bytes);
    return error;
  };
  if (required || (optional && (!compares || side.long_sends.choose_ring()))) {
    const int error = timed(true, [&] { return side.ring->execute(access, pieces, required); });
    if (error != 0 || pieces.empty()) return statistics.note(QpStatistics::kRing), error;
  }
  const int error = timed(false, [&] { return by_system_call(access, pieces, hazard); });
  if (error == EINTR) side.stepped = true;
  // With `refuses_calls` or `stepped` set, the caller's next try gives the whole request to the
  // ring.
  if (error == EPERM || error == EINTR) return ECANCELED;
  return statistics.note(QpStatistics::kSystemCall), error;
}

int Owner::in_own_memory(const MrAccess& access, Pieces& pieces) const {
  mr::OwnMemory& own = driver_.regions.memory;
  const bool one_sided_change = access.opcode != IBV_WR_RDMA_READ && access.opcode != IBV_WR_SEND;
  for (; !pieces.empty(); pieces.advance(pieces.front().length)) {
    const Piece& piece = pieces.front();
    const mr::Extent extent = access.extent_of(piece);
    if (driver_.observers) [[unlikely]] {
      driver_.observers.tell(&verbs::Observer::accessing,
                             driver_.block() << kQpIndexBits | index_of(access.qp_tag),
                             access.opcode, extent, piece.length);
      if (one_sided_change)
        driver_.observers.tell(&verbs::Observer::changing, extent.bytes(piece.length));
    }
    uint64_t before = 0;
    const int error = is_one_instruction(access.opcode) ? own.apply(extent, access.atomic(), before)
                      : access.opcode == IBV_WR_RDMA_READ
                          ? own.read(extent, piece.local, piece.length)
                          : own.write(extent, piece.local, piece.length);
    if (one_sided_change) driver_.observers.tell(&verbs::Observer::changed);
    if (error != 0) return EFAULT;
    if (is_atomic(access.opcode)) std::memcpy(piece.local, &before, sizeof before);
  }
  return 0;
}

// Moves the pieces that our mapping covers, and leaves the rest for another way.
int Owner::by_mapping(const MrAccess& access, Pieces& pieces, shm::Hazard& hazard) const {
  const os::InLibrary in_library;
  if (!hazard.begin(shm::Touch::kDirect)) return ECANCELED;
  const mr::Import* import = import_of(*access.region, access.opcode != IBV_WR_RDMA_READ);
  while (import && !pieces.empty()) {
    const Piece& piece = pieces.front();
    std::byte* theirs = import->find(access.extent_of(piece).address, piece.length);
    if (!theirs ||
        (is_one_instruction(access.opcode) && reinterpret_cast<uintptr_t>(theirs) % 8 != 0))
      break;
    if (const mr::Dma dma; !import->reach([&] { access.apply(theirs, piece); })) break;
    pieces.advance(piece.length);
  }
  hazard.end();
  return 0;
}

int Owner::by_system_call(const MrAccess& access, Pieces& pieces, shm::Hazard& hazard) const {
  Peer::Side& side = peer_->side();
  const mr::Dma dma;
  while (!pieces.empty()) {
    if (side.refuses_calls) return EPERM;
    const std::optional<ssize_t> by_id = call_by_id(side, access, pieces, hazard);
    if (!by_id && !side.memory_file) return EINTR;
    ssize_t moved = by_id ? *by_id : call_by_file(side.memory_file, access, pieces.front(), hazard);
    if (moved <= 0) {
      const auto error = static_cast<int>(moved == 0 ? EFAULT : -moved);
      // A slow owner may empty the iovec after we have already taken its cancellation.
      if (error == ECANCELED || hazard.take_cancellation() ||
          (hazard.iovecs_emptied() && access.extent_of(pieces.front()).address != 0))
        return ECANCELED;
      if (error == EFAULT) return EFAULT;
      if (error == ENOMEM) return EAGAIN;
      if (!peer_->alive()) return ESRCH;
      // The call is refused: by a sandbox, by Yama, after a change of user, or because the main
      // thread of a peer in another pid namespace has ended.
      side.refuses_calls = true;
    }
    while (moved > 0 && !pieces.empty()) {
      const auto part = static_cast<uint32_t>(std::min<size_t>(moved, pieces.front().length));
      pieces.advance(part);
      moved -= part;
    }
  }
  return 0;
}

}  // namespace hv::transport
