# shellcheck shell=bash
# two_hosts.sh CASE: runs servers on one of two hosts, and clients on the other.
# shellcheck source=tests/network/hosts.sh
source "$(dirname "$0")/hosts.sh"

net=10.0.0.

# drop PERCENT: of the RoCE packets that arrive at either end.
drop() {
  local rules="table inet t { chain c { type filter hook input priority 0;
    udp dport 4791 numgen random mod 1000 < ${1}0 counter drop; }; }"
  nft "${rules/numgen random mod 1000 < 1000/}"
  "${far[@]}" nft "${rules/numgen random mod 1000 < 1000/}"
}

options=()
# pair PATTERN COMMAND [CLIENT_WORDS [SERVER_WORDS]]: the client's default is the server's address.
# shellcheck disable=SC2206 # The words are split on purpose.
pair() {
  echo "$2"
  server=("$scratch/bin/hostverbs" run --address "${net}1" "${options[@]}" -- $2 ${4-})
  client=("${far[@]}" "$scratch/bin/hostverbs" run --address "${net}2" -- $2 ${3-10.0.0.1})
  run_pair 18515
  grep -Eq -- "$1" client.log || fail "no line of the client's matches: $1"
  ! grep -q "invalid data" ./*.log || fail "the data changed on the way"
}

pingpong() { pair "^300 iters in" "ibv_$1_pingpong -g 0 -n 300 -c ${2-}"; }
perftest() { pair "^ *[0-9]+ +[0-9]+ " "ib_$1 -F -n $2"; }
rping() {
  pair_ready=cm_listens pair "rdma-ping-49:" "rping -a ${net}1${scope-} -p 18515 -C 50 -V -S 5000" "-c -v" -s
}

# 1,000 QPs, each with five requests of 8 KiB.
many_qps() {
  local verb
  for verb in read write; do perftest "${verb}_bw -q 1000 -s 8192" 5; done
}

reliable_programs() {
  pingpong rc
  pingpong rc -e
  pingpong srq
  rping
  local verb
  for verb in send write read atomic; do
    perftest "${verb}_lat" 100
    perftest "${verb}_bw" 100
  done
  many_qps
}

case $1 in
  clean)
    reliable_programs
    pingpong uc
    pingpong ud
    ;;
  lossy)
    drop 2
    reliable_programs
    [[ $(nft list ruleset) != *"packets 0 "* ]] || fail "nothing was lost"
    ;;
  briefly_lossy)
    drop 2
    pingpong rc -e
    rping
    [[ $(nft list ruleset) != *"packets 0 "* ]] || fail "nothing was lost"
    ;;
  ipv6)
    net=fd00::
    pingpong rc
    pingpong ud
    rping
    "${far[@]}" "$scratch/bin/hostverbs" run -- rping -c -a fd00::1 &>client.log || true
    grep -q "RDMA_CM_EVENT_REJECTED, error 8" client.log || fail "a closed port was no rejection"
    ip address add fe80::1/64 dev eth0 nodad
    "${far[@]}" ip address add fe80::2/64 dev eth0 nodad
    net=fe80:: scope=%eth0 rping
    ;;
  partition)
    # Eight tries of 4.096 us << 14 take 537 ms.
    server=("$scratch/bin/hostverbs" run --address 10.0.0.1 -- ib_write_bw -F -D 100 -u 14)
    start_server 18515
    start_side client "${far[@]}" "$scratch/bin/hostverbs" run --address 10.0.0.2 -- \
      ib_write_bw -F -D 100 -u 14 10.0.0.1
    until (($(awk '$1 == "eth0:" { print $2 }' /proc/net/dev) > 1000000)); do
      kill -0 "${pair_pids[-1]}" || fail "the client ended early"
      sleep 0.01
    done
    start=${EPOCHREALTIME/./}
    drop 100
    ! wait "${pair_pids[-1]}" || fail "the client succeeded"
    elapsed=$(((${EPOCHREALTIME/./} - start) / 1000))
    echo "The QP failed after $elapsed ms"
    grep -q "Failed status 12" client.log || fail "the status was not IBV_WC_RETRY_EXC_ERR"
    ((elapsed >= 500 && elapsed < 20000)) || fail "that is not the time that its retries take"
    ;;
  capture)
    options=(--pcap all.pcap)
    rping
    tshark -r all.pcap -o ip.check_checksum:TRUE --disable-protocol rpcordma >decoded.log 2>/dev/null
    for seen in ConnectRequest ConnectReply ReadyToUse "RDMA Read Request" "RDMA Write Middle" \
      "Send Only" Acknowledge DisconnectRequest; do
      grep -q "$seen" decoded.log || fail "the capture has no $seen"
    done
    ! grep -Eq "Malformed|BAD|UDP" decoded.log || fail "tshark could not decode everything"
    ;;
  *) fail "unknown case $1" ;;
esac
