# shellcheck shell=bash disable=SC2016 # The variables in single quotes are jq's.
# --trace, read back with a JSON parser.
# shellcheck source=tests/check/harness.sh
source "$(dirname "$0")/harness.sh"

traced=("${run[@]}" --trace trace.json)

# `arrows` pairs the marks at the two ends of each flow, as a viewer would: by track and time.
queries='
  def marks($category): [.traceEvents[] | select(.ph == "X" and .cat == $category)];
  def names($category): marks($category) | map(.name);
  def tracks: [.traceEvents[] | select(.name == "thread_name") | .args.name];
  def spans: [.traceEvents[] | select(.ph == "b" or .ph == "e")] | group_by(.id) |
    map(.[0] + {end: .[1].ts});
  def place: "\(.pid) \(.tid) \(.ts)";
  def arrows: (marks("post") + marks("receive") | INDEX(place)) as $marks |
    [.traceEvents[] | select(.ph == "s" or .ph == "f")] | group_by(.id) |
    map({from: $marks[.[] | select(.ph == "s") | place], to: $marks[.[] | select(.ph == "f") | place]});
'
trace_has() { gojq -e "$queries $1" "${2-trace.json}" >/dev/null || fail "the trace lacks: $1"; }

test_each_send_of_rping_is_joined_to_its_receive() {
  local link
  type rping >/dev/null || skip "needs rping"
  # rping cancels threads, which ASan's own sigaltstack call does not survive.
  export ASAN_OPTIONS=use_sigaltstack=0
  cat >pair.sh <<'END'
rping -s -a 127.0.0.1 -p "$1" -C 10 -V &
for ((tries = 0; tries < 3000; ++tries)); do
  grep -Eq "@hostverbs/port/[0-9a-f]+/$1/" /proc/net/unix && break
  sleep 0.01
done
rping -c -a 127.0.0.1 -p "$1" -C 10 -V && wait $!
END
  for link in --wire=0 --wire; do
    exits 0 "${traced[@]}" "$link" -- bash pair.sh $((10000 + $$ % 20000))
    # In each ping both sides send twice, and the server reads and writes once.
    trace_has '(marks("post") | map(select(.name == "SEND"))) as $sends | ($sends | length == 40) and
      (arrows | (map(.from) | sort) == ($sends | sort) and (map(.to) | unique | length == 40) and
        all(.from.pid != .to.pid and .from.ts < .to.ts and .from.args.bytes == .to.args.bytes))'
    # A receive causes the next send, so an arrow that was one message off would cross another.
    trace_has 'arrows | sort_by(.from.ts) | [.[:-1], .[1:]] | transpose | all(.[0].to.ts < .[1].from.ts)'
    trace_has 'spans | all(.end >= .ts) and
      ([.[] | select(.args.end == "polled" and (.name | test("RDMA (READ|WRITE)$")))] | length == 20)'
    trace_has 'tracks | map(.[:2]) | sort == ["CM", "CM", "CQ", "CQ", "QP", "QP"]'
    trace_has 'names("state") | contains(["created", "INIT", "RTR", "RTS", "ERR", "destroyed"])'
    trace_has 'names("cm") | map(select(endswith("_ESTABLISHED"))) | length == 2'
    trace_has '[.traceEvents[] | select(.name == "process_name") | .args.name] == ["rping", "rping"]'
  done
}

test_datagrams_are_joined_only_if_none_was_lost() {
  exits 0 "${traced[@]}" -- scenarios datagrams <<<200
  [[ ! -s stderr ]] || fail "a trace has output"
  trace_has 'arrows | length == 200 and (map(.from.ts) | . == sort) and (map(.to.ts) | . == sort)'
  exits 0 "${traced[@]}" --fault drop@1 -- scenarios datagrams <<<199
  trace_has 'names("fault") == ["packet dropped"] and (marks("receive") | length == 199) and arrows == []'
}

test_findings_failures_and_port_events() {
  exits 66 "${traced[@]}" --check -- "$mistakes/remote-access"
  trace_has 'names("finding") | index("error[remote-access]")'
  trace_has 'spans | any(.args.status == "REM_ACCESS_ERR")'
  exits 0 "${traced[@]}" --fault port-down=10ms@1 -- scenarios port-down
  trace_has 'names("event") | contains(["IBV_EVENT_PORT_ERR", "IBV_EVENT_PORT_ACTIVE"])'
}

test_link_changes() {
  # An address of its own, since `link` reaches every process of the user that has the address.
  local address=127.9.$(($$ / 250 % 250)).$((1 + $$ % 250))
  start hostverbs run --address "$address" --trace trace.json -- scenarios hung
  eventually test -s stdout
  hostverbs link "$address" delay=200us
  hostverbs link "$address" down
  stop
  trace_has 'names("link") | contains(["hostverbs0: up, delay=200us", "hostverbs0: down"])'
  trace_has 'names("event") | index("IBV_EVENT_PORT_ERR")'
}

test_it_survives_sigkill() {
  local victim
  for victim in program run; do
    : >stdout
    start "${traced[@]}" -- scenarios hung
    eventually test -s stdout
    if [[ $victim == run ]]; then kill -KILL "$started"; else kill -KILL "$(output)"; fi
    wait "$started" || true
    trap 'rm -rf "$scratch"' EXIT
    eventually grep -qx ']}' trace.json
    trace_has 'spans | map(select(.name | endswith("RDMA WRITE")).args.end) == [limit(5; repeat("never polled"))]'
  done
}

test_a_long_run_keeps_its_end() {
  skip_if_sanitized
  exits 0 "${traced[@]}" -- one_sided flood
  error_has '^hostverbs: the trace has the last 131072 of 15[0-9]{4} records$'
  (($(wc -c <trace.json) < 100000000)) || fail "the file is too large"
  grep -q '"wr_id":"0xc350"' trace.json || fail "the last request is missing"
  ! grep -q '"wr_id":"0x1"' trace.json || fail "the first request is still there"
}

test_without_run_each_process_has_a_file() {
  eval "$(hostverbs env --address 127.0.0.1 --trace trace.json)"
  exits 0 "$mistakes/receive-too-short" fixed
  gojq -s '{traceEvents: map(.traceEvents[])}' trace.json.* >both.json
  trace_has 'names("post") == ["SEND"] and names("receive") == ["RECV"]' both.json
}

test_a_file_that_cannot_be_written() {
  refuses 2 'no/trace": No such file' "${run[@]}" --trace no/trace -- true
  refuses 125 'No space left' "${run[@]}" --trace /dev/full -- true
}

"test_$1"
