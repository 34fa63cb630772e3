# shellcheck shell=bash
# gloo.sh near|far PROGRAM: four ranks of gloo.cpp, of which the odd ones are on that host.
# shellcheck source=tests/stacks/counted_hosts.sh
source "$(dirname "$0")/counted_hosts.sh"
declare -n on_odd=on_$1

# Where a chunk of the ring allreduce is empty, Gloo sends a word that the peer ignores, from a
# buffer that it goes on changing. Nor does it await those sends' completions.
[[ ! ${HOSTVERBS_CHECK-} ]] || export HOSTVERBS_ALLOW=send-buffer-changed

mkdir addresses
for rank in 0 2; do
  start_side rank$rank "${on_near[@]}" "$2" $rank 4 addresses
  start_side rank$((rank + 1)) "${on_odd[@]}" "$2" $((rank + 1)) 4 addresses
done
for rank in 3 2 1 0; do
  finish rank$rank
  grep "^All results of rank $rank are right" rank$rank.log || fail "rank $rank did not finish"
done
expect_rdma "$1" 64
