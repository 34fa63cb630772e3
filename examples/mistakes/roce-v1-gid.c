// An adapter may list each IP address twice, first for RoCE v1, which no router forwards. Run this
// with --like connectx.
#include "pair.h"

static void connect_by_first_ipv4_gid(void) {
  struct ibv_gid_entry table[16];
  const ssize_t entries = ibv_query_gid_table(context, table, 16, 0);
  const struct ibv_gid_entry* entry = table;
  while (entry < table + entries &&
         (entry->gid.raw[11] != 0xff || (fixed && entry->gid_type != IBV_GID_TYPE_ROCE_V2)))
    ++entry;
  EXPECT(entry < table + entries);
  swap_cards();
  terms.ah_attr.grh.sgid_index = (uint8_t)entry->gid_index;
  exchange(&entry->gid, &terms.ah_attr.grh.dgid, sizeof entry->gid);
  connect_qp();
}

void server(void) { connect_by_first_ipv4_gid(); }

void client(void) { connect_by_first_ipv4_gid(); }
