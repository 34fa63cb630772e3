// libibverbs' helpers for programs that talk to the kernel's RDMA stack themselves. hostverbs
// itself uses none of them.
#include <fcntl.h>
#include <infiniband/sa.h>
#include <rdma/ib_user_sa.h>
#include <unistd.h>

#include <cstring>
#include <string>

#include "abi/entry.hpp"

namespace hv::abi {
namespace {

// Copies between a kernel struct and its verbs twin, whose fields have the same names but other
// orders and sizes.
void assign(auto& to, const auto& from) {
  if constexpr (std::is_scalar_v<std::remove_reference_t<decltype(to)>>) {
    to = static_cast<std::remove_reference_t<decltype(to)>>(from);
  } else {
    std::memcpy(&to, &from, sizeof to);
  }
}
#define HV_COPY(field) assign(to->field, from->field)

void copy_path(auto* to, const auto* from) {
  HV_COPY(dgid), HV_COPY(sgid), HV_COPY(dlid), HV_COPY(slid), HV_COPY(raw_traffic);
  HV_COPY(flow_label), HV_COPY(hop_limit), HV_COPY(traffic_class), HV_COPY(reversible);
  HV_COPY(numb_path), HV_COPY(pkey), HV_COPY(sl), HV_COPY(mtu_selector), HV_COPY(mtu);
  HV_COPY(rate_selector), HV_COPY(rate), HV_COPY(packet_life_time_selector);
  HV_COPY(packet_life_time), HV_COPY(preference);
}

}  // namespace

HV_EXPORT void ibv_copy_path_rec_from_kern(ibv_sa_path_rec* to, ib_user_path_rec* from) {
  copy_path(to, from);
}

HV_EXPORT void ibv_copy_path_rec_to_kern(ib_user_path_rec* to, ibv_sa_path_rec* from) {
  copy_path(to, from);
}

HV_EXPORT void ibv_copy_ah_attr_from_kern(ibv_ah_attr* to, ib_uverbs_ah_attr* from) {
  HV_COPY(grh.dgid), HV_COPY(grh.flow_label), HV_COPY(grh.sgid_index), HV_COPY(grh.hop_limit);
  HV_COPY(grh.traffic_class), HV_COPY(dlid), HV_COPY(sl), HV_COPY(src_path_bits);
  HV_COPY(static_rate), HV_COPY(is_global), HV_COPY(port_num);
}

HV_EXPORT void ibv_copy_qp_attr_from_kern(ibv_qp_attr* to, ib_uverbs_qp_attr* from) {
  HV_COPY(cur_qp_state), HV_COPY(path_mtu), HV_COPY(path_mig_state), HV_COPY(qkey);
  HV_COPY(rq_psn), HV_COPY(sq_psn), HV_COPY(dest_qp_num), HV_COPY(qp_access_flags);
  HV_COPY(pkey_index), HV_COPY(alt_pkey_index), HV_COPY(en_sqd_async_notify), HV_COPY(sq_draining);
  HV_COPY(max_rd_atomic), HV_COPY(max_dest_rd_atomic), HV_COPY(min_rnr_timer), HV_COPY(port_num);
  HV_COPY(timeout), HV_COPY(retry_cnt), HV_COPY(rnr_retry), HV_COPY(alt_port_num);
  HV_COPY(alt_timeout);
  to->cap = {from->max_send_wr, from->max_recv_wr, from->max_send_sge, from->max_recv_sge,
             from->max_inline_data};
  ibv_copy_ah_attr_from_kern(&to->ah_attr, &from->ah_attr);
  ibv_copy_ah_attr_from_kern(&to->alt_ah_attr, &from->alt_ah_attr);
}

HV_EXPORT const char* ibv_get_sysfs_path() { return "/sys"; }

// Returns the length of the file's text without its last newline, or -1.
HV_EXPORT int ibv_read_sysfs_file(const char* folder, const char* file, char* text, size_t size) {
  ssize_t length = -1;
  const int error = status([&] {
    const std::string path = std::string(folder) + '/' + file;
    const os::Fd fd(os::checked(open(path.c_str(), O_RDONLY | O_CLOEXEC), "open"));
    length = os::checked(read(fd.get(), text, size), "read");
    if (length > 0 && text[length - 1] == '\n') --length;
    require_at_most("the length of the text", length + 1, size, ERANGE);
    text[length] = '\0';
  });
  return error == 0 ? static_cast<int>(length) : -1;
}

}  // namespace hv::abi
