# shellcheck shell=bash
# libfabric.sh [FOLDER]: fi_pingpong checks its data over each type of endpoint, on one host and
# between two. FOLDER has another libfabric than the system's.
# The verbs provider passes over loopback interfaces, so even the first needs another.
# shellcheck source=tests/network/hosts.sh
source "$(dirname "$0")/../network/hosts.sh"

libraries=${1-}
# RxM loses the last completions if it is preempted between polling its CQ and reading its peer's
# disconnection. With this many microseconds between such reads, none falls at the end of a run.
export FI_OFI_RXM_CM_PROGRESS_INTERVAL=1000000

# pingpong PROVIDER ENDPOINT BYTES
pingpong() {
  local command=(env "LD_LIBRARY_PATH=$libraries" fi_pingpong -p "$1" -e "$2" -S "$3" -I 20 -c)
  server=("${on_near[@]}" "${command[@]}")
  client=("${on_client[@]}" "${command[@]}" 10.0.0.1)
  run_pair 47592
  grep -E "^[0-9.km]+ +20 +=20 " client.log || fail "${command[*]} has no result"
}

each_endpoint() {
  pingpong verbs msg 100000
  pingpong "verbs;ofi_rxm" rdm 300000
  pingpong verbs dgram 900
}

on_client=("${on_near[@]}")
each_endpoint
on_client=("${on_far[@]}")
each_endpoint
