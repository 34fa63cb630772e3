#include "queue/request_store.hpp"

#include <algorithm>

namespace hv::queue {

Allocation allocate(size_t size) {
  return {new std::byte[size], std::default_delete<std::byte[]>()};
}

RequestStore::RequestStore(const ibv_qp_cap& cap, bool datagram, const Allocator& allocator)
    : datagram_(datagram),
      sges_offset_(sizeof(ibv_send_wr) + (datagram ? sizeof(AddressVector) : 0)),
      stride_(sges_offset_ +
              sizeof(ibv_sge) * std::max(cap.max_send_sge, 2 + cap.max_inline_data / 16)),
      bytes_(cap.max_send_wr > 0 ? allocator(stride_ * cap.max_send_wr) : nullptr) {}

[[gnu::noinline]] void RequestStore::store(uint32_t index, const ibv_send_wr& wr) {
  ibv_send_wr& stored = request(index);
  stored = wr;
  stored.next = nullptr;
  stored.sg_list = sges(index);
  if (datagram_) {
    stored.wr.ud.ah =
        new (&stored + 1) AddressVector(*static_cast<const AddressVector*>(wr.wr.ud.ah));
  } else if (wr.opcode == IBV_WR_BIND_MW) {
    const BindKeys keys = BindKeys::of(wr);
    stored.wr.rdma = {keys.region, keys.window};
    stored.bind_mw.mw = nullptr;
    stored.bind_mw.bind_info.mr = nullptr;
    stored.num_sge = 0;
    return;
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
  stored.num_sge = 1;
}

}  // namespace hv::queue
