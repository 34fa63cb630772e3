# shellcheck shell=bash
# hostverbs ps and top
# shellcheck source=tests/check/harness.sh
source "$(dirname "$0")/harness.sh"

# Starts a pair that hangs, and sets `pid` to its client's.
start_hung() {
  start "${run[@]}" "$@" -- scenarios hung
  eventually test -s stdout
  pid=$(output)
}

# listed FILTER: the client's entry passes it.
listed() { hostverbs ps --json | tee stderr | gojq -e ".[] | select(.pid == $pid) | $1" >/dev/null; }

test_a_hung_program() {
  local link
  for link in local wire; do
    : >stdout
    start_hung --wire="$([[ $link == wire ]] && echo 1 || echo 0)"
    eventually listed '.name == "client" and (.stopped | not) and (.qps | length == 1) and (.qps[0] |
      .type == "RC" and .state == "RTS" and .peer.address == "127.0.0.1" and .link == "'$link'" and
      .send_queue == {used: 5, depth: 16, unsignaled: 3} and .receive_queue.used == 2 and
      .sent_bytes == 500 and .errors == 0)'
    stop
    ! listed true || fail "an ended process is listed"
  done
}

test_a_stopped_program() {
  start_hung
  kill -STOP "$pid"
  eventually listed '.stopped and .qps[0].send_queue.used == 5'
  exits 0 hostverbs ps
  output_has "\b$pid\b.*client.*stopped"
  output_has 'RC +RTS .* 5/16 +3 +2/16'
  exits 0 hostverbs top --count 2 --interval 0.01
  [[ $(grep -c "\b$pid\b.*client" stdout) == 2 ]] || fail "top did not show it twice"
}

test_counters() {
  start "${run[@]}" --fault write=REM_ACCESS_ERR@2 -- scenarios hung
  eventually test -s stdout
  pid=$(output)
  eventually listed '.qps[0] | .state == "ERR" and .errors >= 1'
}

"test_$1"
