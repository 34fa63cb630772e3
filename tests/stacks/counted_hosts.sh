# shellcheck shell=bash
# The two hosts of hosts.sh, with counters that show whether a stack fell back to TCP.
# shellcheck source=tests/network/hosts.sh
source "$(dirname "${BASH_SOURCE[0]}")/../network/hosts.sh"

nft -f - <<END
table inet traffic {
  counter tcp_bytes {}
  counter roce_bytes {}
  chain count {
    meta l4proto tcp counter name tcp_bytes
    udp dport 4791 counter name roce_bytes
  }
  chain incoming { type filter hook input priority 0; jump count; }
  chain outgoing { type filter hook output priority 0; oif != lo jump count; }
}
END

# counted NAME: prints the bytes that the near host has sent and received.
counted() { nft list counter inet traffic "$1_bytes" | grep -Po ' bytes \K[0-9]+'; }

# expect_rdma near|far MIB: fails unless TCP carried too little for a payload of that size. If the
# peer was on the far host, RoCE packets must have carried all of the payload.
expect_rdma() {
  local tcp roce payload=$(($2 << 20))
  tcp=$(counted tcp)
  roce=$(counted roce)
  echo "TCP carried $tcp bytes, and RoCE packets $roce"
  ((tcp < payload / 20)) || fail "data went over TCP"
  [[ $1 == near ]] || ((roce >= payload)) || fail "the data did not go in RoCE packets"
}

# finish NAME: as finish_side, for a side of any name. It also prints the checker's findings.
finish() {
  local status=0
  wait "${pair_pids[-1]}" || status=$?
  unset 'pair_pids[-1]'
  ((status == 0)) || fail "$1 ended with status $status"
  [[ ${HOSTVERBS_CHECK-} ]] || return 0
  # A launcher such as mpiexec may drop the status 66 of a command on the other host.
  ! grep -q "^hostverbs: error" "$1.log" || fail "the checker found an error in $1"
  grep -E "^(hostverbs: |  )" "$1.log" || true
}
