#include "transport/local/ring_server.hpp"

#include "os/process.hpp"
#include "transport/access.hpp"
#include "transport/rules/responder_rules.hpp"

namespace hv::transport {

using namespace std::chrono_literals;
using shm::RequestRing;

uint32_t RingServer::open_area() {
  os::Segment::Block block(driver_.segment, sizeof(shm::PeerArea));
  const uint32_t area = block.offset();
  const std::lock_guard held(lock_);
  areas_.emplace(ring_of(area), std::move(block));
  return area;
}

os::Segment::Block RingServer::close_area(uint32_t area) {
  const std::lock_guard held(lock_);
  if (driver_.shared.active_ring == ring_of(area)) driver_.shared.active_ring = 0;
  recent_ = {};
  return std::move(areas_.extract(ring_of(area)).mapped());
}

[[gnu::flatten, gnu::noinline]] bool RingServer::try_to_serve(uint32_t ring) {
  const std::unique_lock held(lock_, std::try_to_lock);
  if (!held) return false;
  RequestRing* rung = driver_.segment.view().at<RequestRing>(ring);
  if (std::ranges::find(recent_, rung) == recent_.end()) {
    if (!areas_.contains(ring)) return false;
    std::shift_right(recent_.begin(), recent_.end(), 1);
    recent_.front() = rung;
  }
  for (RequestRing* one : recent_) {
    if (one && one->has_requests()) serve(*one);
  }
  return true;
}

void RingServer::serve(RequestRing& ring) {
  // Seq_cst: either we see the word that RingClient::take_back() stores, or the requester sees us
  // serving.
  ring.serving.store(1, std::memory_order_seq_cst);
  const uint64_t word = ring.guard.word.load(std::memory_order_seq_cst);
  const uint64_t first = std::max<uint64_t>(ring.served, word) + 1;
  // Acquire: the request and its bytes. Pairs with the release in RingClient::post().
  const auto is_posted = [&](uint64_t sequence) {
    return sequence - first < shm::kMaxPieces &&
           ring.request(sequence).sequence.load(std::memory_order_acquire) == sequence;
  };
  uint64_t next = first;
  if (is_posted(next)) {
    const uint32_t first_qpn = driver_.shared.identity.block << kQpIndexBits;
    const auto qpn_of = [&](uint64_t at) { return first_qpn | index_of(ring.request(at).qp_tag); };
    shm::Hazard hazard(hint_, qpn_of(next), ring.request(next).key);
    // The releases below publish the requests' bytes and `error` to RingClient::settle().
    for (bool failed = ring.failed.load(std::memory_order_relaxed) > word; is_posted(next);
         ++next) {
      if (failed) continue;
      if (const int error = execute(ring, next, word, hazard); error == 0) {
        ring.executed.store(next, std::memory_order_release);
      } else if (failed = true; error != ECANCELED) {
        ring.error = error;
        ring.failed.store(next, std::memory_order_release);
      }
    }
    ring.done.store(ring.executed.load(std::memory_order_relaxed), std::memory_order_release);
  }
  ring.served = next - 1;
  ring.serving.store(0, std::memory_order_release);
}

// Executes one request, which the requester has already checked. ESTALE if its key or QP has been
// revoked since, and ECANCELED if it has been taken back.
int RingServer::execute(RequestRing& ring, uint64_t sequence, uint64_t word, shm::Hazard& hazard) {
  shm::RingRequest& request = ring.request(sequence);
  const auto opcode = static_cast<ibv_wr_opcode>(request.opcode % 16);
  const uint16_t tag = request.qp_tag;
  const uint32_t key = request.key;
  const uint32_t length = request.length;
  const size_t unit = request.unit;
  const uint32_t qpn = driver_.shared.identity.block << kQpIndexBits | index_of(tag);
  hazard.turn_to(qpn);
  hazard.use(key);
  const shm::StateWord state = driver_.shared.qps[index_of(tag)].load_word();
  const bool atomic = is_one_instruction(opcode);
  mr::Extent extent{};
  if (!shm::QpRecord::can_receive(state.state()) || state.tag(qpn) != tag ||
      length > (unit == 0 ? shm::kInlineBytes : RequestRing::kLongestRequest) ||
      driver_.shared.keys.resolve(key, use_for(opcode, request.pd, qpn), request.iova, length,
                                  extent) ||
      (atomic && length != 8)) [[unlikely]]
    return ESTALE;

  mr::OwnMemory& own = driver_.regions.memory;
  if (atomic) {
    driver_.observers.tell(&verbs::Observer::accessing, qpn, opcode, extent, length);
    // An atomic is never repeated by another way, so it needs no guard.
    std::array<uint64_t, 2> operands{};
    std::memcpy(&operands, request.bytes.data(), sizeof operands);
    uint64_t before = 0;
    const int error = own.apply(extent, {opcode, operands[0], operands[1]}, before);
    std::memcpy(ring.result.data(), &before, sizeof before);
    return error;
  }
  const bool reads = opcode == IBV_WR_RDMA_READ;
  std::byte* bytes = unit != 0 ? &ring.data[unit * RequestRing::kUnit]
                     : reads   ? ring.result.data()
                               : request.bytes.data();
  if (extent.cautions(length) == 0) [[likely]] {
    const mr::Dma dma;
    mr::follow_earlier_copies();
    return ring.guard.copy(word, reads ? bytes : extent.data(), reads ? extent.data() : bytes,
                           length, ring.receipt, sequence)
               ? 0
               : ECANCELED;
  }
  driver_.observers.tell(&verbs::Observer::accessing, qpn, opcode, extent, length);
  int error = ECANCELED;
  ring.guard.announce(word, [&] {
    error = reads ? own.read(extent, bytes, length) : own.write(extent, bytes, length);
    if (error == 0) ring.receipt.sign(sequence);
  });
  return error;
}

void RingServer::attend(uint32_t area) {
  {
    const std::lock_guard held(lock_);
    serve(*driver_.segment.view().at<RequestRing>(ring_of(area)));
  }
  driver_.peers().wake_requesters();
  if (spinning_ || !os::has_processor_to_spare()) return;
  spinning_ = true;
  next_look_ = os::Clock::now() + 1ms;
  driver_.shared.attendance.add();
  driver_.loop.spin([this] { return spinning_ = spin(); });
}

// Spins for one slice of time, after which the thread looks at its descriptors. False to stop
// spinning.
bool RingServer::spin() {
  constexpr os::Duration kIdle = 50us;
  const os::Instant start = os::Clock::now();
  if (start >= next_look_) {
    if (!os::has_processor_to_spare()) return false;
    next_look_ = start + 4ms;
  }
  for (unsigned served = 1; os::spin_until([&] { return driver_.serve_requests(); }, kIdle);
       ++served) {
    if (served % 16 == 0 && os::Clock::now() >= start + 100us) return true;
  }
  return false;
}

}  // namespace hv::transport
