# shellcheck shell=bash
# ucx.sh TRANSPORTS: ucx_perftest's tagged and active messages, puts, gets and atomics, on one host.
# shellcheck source=tests/clients/harness.sh
source "$(dirname "$0")/../clients/harness.sh"
transports=$1

# The sizes take the short, the buffered and the rendezvous protocols.
for test in tag_lat tag_bw ucp_am_lat ucp_am_bw ucp_put_bw ucp_get; do
  for size in 8 2000 300000; do echo "$test.$size -t $test -s $size"; done
done >tests.txt
for test in ucp_put_lat ucp_add ucp_fadd ucp_swap ucp_cswap; do
  echo "$test.8 -t $test -s 8"
done >>tests.txt
# Those may emulate atomics with messages. These are the device's own.
if [[ $transports == *rc_verbs* ]]; then
  for test in add_mr fadd cswap; do echo "$test.8 -t $test -s 8 -x rc_verbs -d hostverbs0:1"; done
fi >>tests.txt

# run_tests FILE
run_tests() {
  local port name
  port=$(free_port)
  server=("${on_device[@]}" env "UCX_TLS=$transports" ucx_perftest -p "$port" -b "$1" -n 20 -w 2 -f)
  client=("${server[@]}" 127.0.0.1)
  run_pair "$port"

  while read -r name _; do
    grep -Eq "^ *$name +20 " client.log || fail "$name has no result"
  done <"$1"
  ! grep -E "UCX +(ERROR|WARN)" ./*.log | grep -v "CPU affinity" || fail "UCX complained"
}

grep ucp_put_bw tests.txt >puts.txt
grep -v ucp_put_bw tests.txt >others.txt
run_tests others.txt
# This test does mark its last round in a buffer that earlier puts are still sending.
[[ ! ${HOSTVERBS_CHECK-} ]] || export HOSTVERBS_ALLOW=send-buffer-changed
run_tests puts.txt
