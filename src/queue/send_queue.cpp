#include "queue/send_queue.hpp"

#include <algorithm>

namespace hv::queue {

Allocation allocate(size_t size) {
  return {new std::byte[size], std::default_delete<std::byte[]>()};
}

RequestStore::RequestStore(const ibv_qp_cap& cap, const Allocator& allocator)
    : stride_(sizeof(Entry) +
              sizeof(ibv_sge) * std::max<size_t>(cap.max_send_sge, 2 + cap.max_inline_data / 16)),
      bytes_(cap.max_send_wr > 0 ? allocator(stride_ * cap.max_send_wr) : nullptr) {}

[[gnu::noinline]] void RequestStore::store(uint32_t index, const ibv_send_wr& wr, bool datagram) {
  Entry& stored = entry(index);
  stored.wr = wr;
  stored.wr.next = nullptr;
  stored.wr.sg_list = sges(index);
  if (datagram) {
    stored.wr.wr.ud.ah =
        std::construct_at(&stored.address, *static_cast<const AddressVector*>(wr.wr.ud.ah));
  } else if (wr.opcode == IBV_WR_BIND_MW) {
    // A bind of no length need not name a region.
    const ibv_mr* mr = wr.bind_mw.bind_info.length > 0 ? wr.bind_mw.bind_info.mr : nullptr;
    std::construct_at(&stored.bound,
                      Bound{{.handle = wr.bind_mw.mw->handle}, {.lkey = mr ? mr->lkey : 0}});
    stored.wr.bind_mw.mw = &stored.bound.mw;
    if (mr) stored.wr.bind_mw.bind_info.mr = &stored.bound.mr;
  }
  if (!is_inline(wr)) {
    std::copy_n(wr.sg_list, wr.num_sge, sges(index));
    return;
  }
  std::byte* end = inline_data(index);
  for (int i = 0; i < wr.num_sge; ++i) {
    end = std::copy_n(reinterpret_cast<const std::byte*>(wr.sg_list[i].addr), wr.sg_list[i].length,
                      end);
  }
  *sges(index) = {.addr = reinterpret_cast<uintptr_t>(inline_data(index)),
                  .length = static_cast<uint32_t>(end - inline_data(index))};
  stored.wr.num_sge = 1;
}

}  // namespace hv::queue
