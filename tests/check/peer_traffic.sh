# shellcheck shell=bash
# ps and top: the bytes that a peer writes and reads, and --run.
# shellcheck source=tests/check/harness.sh
source "$(dirname "$0")/harness.sh"

start_pair() {
  : >stdout
  start "${run[@]}" "$@"
  eventually test -s stdout
  server=$(output)
}

test_every_way_is_counted() {
  local way
  for way in "-- one_sided private" "-- one_sided shared" "--check -- one_sided private" \
    "--wire -- one_sided private"; do
    # shellcheck disable=SC2086 # The words are split on purpose.
    start_pair $way
    exits 0 hostverbs ps --json --run "$started"
    # On the wire, a read that is retransmitted is read again.
    # shellcheck disable=SC2016 # The variables are jq's.
    gojq -e --argjson server "$server" 'length == 2 and all(.pid as $pid | .qps[0] |
      if $pid == $server then .peer_written_bytes == 300800 and
        (.peer_read_bytes == 200000 or .link == "wire" and .peer_read_bytes > 200000)
      else .peer_written_bytes + .peer_read_bytes == 0 end)' stdout >/dev/null ||
      fail "$way: the counts are wrong"
    stop
  done
}

test_the_views_of_one_run() {
  start_pair -- one_sided private
  exits 0 hostverbs ps --run "$started"
  output_has 'RECEIVED +WRITTEN +READ$'
  output_has ' 300.8k +200.0k$'
  exits 0 hostverbs top --run "$started" --count 1 --interval 0.01
  output_has 'WRITTEN/s +READ/s'
  [[ $(grep -c '^process' stdout) == 2 ]] || fail "top shows other processes"

  sleep 60 &
  exits 0 hostverbs ps --json --run $!
  kill $!
  output_is '[]'
  refuses 2 '--run: "x" is not a whole number' hostverbs ps --run x
}

"test_$1"
