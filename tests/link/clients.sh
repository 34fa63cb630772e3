# shellcheck shell=bash
# Real programs, each in a run of its own, while `hostverbs link` is typed beside them.
# shellcheck source=tests/link/harness.sh
source "$(dirname "${BASH_SOURCE[0]}")/harness.sh"

servers=("${hv[@]}" run --device "rail1=${ip[1]}" --device "rail2=${ip[2]}" --)
clients=("${hv[@]}" run --device "rail1=${ip[3]}" --device "rail2=${ip[4]}" --)

# sent_by PID: the bytes that a process's QP has sent.
sent_by() { "${hv[@]}" ps --json | grep -oP "\"pid\":$1,.*?\"sent_bytes\":\K[0-9]+"; }
has_sent_more() { (($(sent_by "$1") > $2)); }

# start_writer RAIL: starts an ib_write_bw pair that runs until it fails, and sets `writer` to the
# client's id.
start_writer() {
  local port options
  port=$(free_port)
  options=(ib_write_bw -d "$1" -p "$port" -F -s 4096 -n 100000000 -N --qp-timeout=14)
  start_side "server-$1" "${servers[@]}" "${options[@]}"
  eventually tcp_listens "$port"
  start_side "client-$1" "${clients[@]}" "${options[@]}" 127.0.0.1
  eventually pgrep -P "${pair_pids[-1]}"
  writer=$(pgrep -P "${pair_pids[-1]}")
  eventually has_sent_more "$writer" 0
}

a_cut_fails_one_rail() {
  start_side events "${servers[@]}" stdbuf -oL ibv_asyncwatch -d rail1
  eventually grep -q "async event FD" events.log
  start_writer rail1
  start_writer rail2
  exits 0 "${hv[@]}" link "${ip[1]}" cut
  # 12 is IBV_WC_RETRY_EXC_ERR.
  eventually grep -q "Failed status 12" client-rail1.log
  eventually has_sent_more "$writer" "$(sent_by "$writer")"
  ! grep -q IBV_EVENT events.log || fail "a cut is not silent"

  exits 0 "${hv[@]}" link "${ip[1]}" down
  exits 0 "${hv[@]}" link "${ip[1]}" up
  eventually grep -q IBV_EVENT_PORT_ACTIVE events.log
  [[ $(grep -o 'IBV_EVENT_[A-Z_]*' events.log | xargs) == *_PORT_ERR\ IBV_EVENT_PORT_ACTIVE ]] ||
    fail "wrong events"
}

# measure SETTING COLUMN PROGRAM...: prints a column of the result. The client's run starts after the
# setting is made, so only the server's run has that.
measure() {
  local port
  port=$(free_port)
  server=("${servers[@]}" "${@:3}" -d rail1 -F -p "$port")
  start_server "$port"
  "${hv[@]}" link "${ip[1]}" "$1"
  start_side client "${clients[@]}" "${@:3}" -d rail1 -F -p "$port" 127.0.0.1
  finish_side client && finish_side server
  awk -v column="$2" '/#bytes/ { getline; print $column }' client.log
}

# perftest measures its clock's speed, which a loaded machine can put off by some percent.
perftest_shows_the_settings() {
  local shortest rate
  shortest=$(measure delay=2ms 3 ib_send_lat -n 20)
  awk "BEGIN { exit !($shortest >= 1800) }" || fail "a latency of $shortest us"
  rate=$(measure rate=1Gbit 4 ib_write_bw -n 200 --report_gbits)
  awk "BEGIN { exit !($rate > 0 && $rate <= 1.1) }" || fail "a rate of $rate Gbit/s"
}

test_a_cut_fails_one_rail() { a_cut_fails_one_rail; }
test_a_cut_fails_one_rail_on_the_wire() { HOSTVERBS_WIRE=1 a_cut_fails_one_rail; }
test_perftest_shows_the_settings() { perftest_shows_the_settings; }
test_perftest_shows_the_settings_on_the_wire() { HOSTVERBS_WIRE=1 perftest_shows_the_settings; }

test_the_checker_names_the_cut() {
  local port
  port=$(free_port)
  server=("${servers[@]}" ibv_rc_pingpong -d rail1 -g 0 -p "$port")
  start_server "$port"
  exits 0 "${hv[@]}" link "${ip[1]}" cut
  "${hv[@]}" run --check --device "rail1=${ip[3]}" -- ibv_rc_pingpong -g 0 -p "$port" 127.0.0.1 \
    &>stdout && fail "the client has succeeded"
  output_has "hostverbs link. has cut the link"
}

test_the_timeline_shows_a_change() {
  exits 0 "${hv[@]}" run --trace trace.json --device "rail1=${ip[1]}" -- bash -c "
    stdbuf -oL ibv_asyncwatch >events.log &
    until grep -qs 'async event FD' events.log; do sleep 0.01; done
    hostverbs link ${ip[1]} cut delay=1ms
    kill \$! && wait"
  grep -q "rail1: up, cut delay=1ms" trace.json || fail "the trace lacks the change"
}

"test_$1"
