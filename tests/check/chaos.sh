# shellcheck shell=bash
# --chaos fails lucky programs, and passes their fixes.
# shellcheck source=tests/check/harness.sh
source "$(dirname "$0")/harness.sh"

# is_caught EXAMPLE [sleeps]: under at least 18 of 20 seeds. The runs overlap only if a failure is a
# long sleep, since programs that spin together delay each other by more than chaos does.
is_caught() {
  local seed pids=() caught=0
  exits 0 "${run[@]}" -- "$mistakes/$1"
  for seed in {1..20}; do
    exits 0 "${run[@]}" --chaos="$seed" -- "$mistakes/$1" fixed
  done
  for seed in {1..20}; do
    "${run[@]}" --chaos="$seed" -- "$mistakes/$1" 2>"$seed.log" &
    pids[seed]=$!
    if [[ ${2-} ]]; then sleep 0.05; else wait $! || true; fi
  done
  for seed in {1..20}; do
    wait "${pids[seed]}" || ! grep -q '^failed: ' "$seed.log" || caught=$((caught + 1))
  done
  echo "$1 failed under $caught of 20 seeds"
  ((caught >= 18)) || fail "that is too few"
}

test_buffer_reused_early() { is_caught send-buffer-changed; }
test_lost_wakeup() { is_caught lucky-wakeup sleeps; }
test_missing_fence() { is_caught missing-fence; }
test_opcode_of_a_failure() { is_caught lucky-opcode; }
test_send_slot() { is_caught lucky-send-slot; }

# is_explained EXAMPLE ACT: on both links the example fails, and the summary shows what chaos did,
# with a line of the example and the seed. The fix passes, and gets no such summary.
is_explained() {
  local link
  exits 0 "${run[@]}" -- "$mistakes/$1"
  for link in --wire=0 --wire; do
    exits 1 "${run[@]}" --chaos=7 "$link" -- "$mistakes/$1"
    error_has '^hostverbs: note.failed-under-chaos.: .* --chaos=7 repeats'
    grep -A3 "^  chaos  *$2" stderr | grep -Eq " $1\.c:[0-9]+$" || fail "the summary lacks: $2"
    exits 0 "${checked[@]}" --chaos=7 "$link" -- "$mistakes/$1" fixed
    nothing_reported
  done
}

test_empty_wakeup_after_arming() { is_explained lucky-full-wakeup "raised an event, and left"; }
test_relaxed_ordering() { is_explained lucky-relaxed-flag "landed an RDMA WRITE before"; }
test_junk_is_explained() { is_explained lucky-opcode "put junk in the opcode"; }

test_reply_before_send_completion() { is_explained failed-under-chaos "gave a receive's"; }

test_a_hang_is_explained() {
  start "${checked[@]}" --chaos=7 -- scenarios partial-drain
  eventually test -s report
  stop
  reported '.rule == "failed-under-chaos" and any(.details[]; .text | test("ran a request late"))'
}

test_capacities_are_exact() {
  exits 0 "${run[@]}" --chaos=1 -- scenarios capacities
  output_is "5 3 7 5"
}

test_the_last_wqe_event_follows_the_completions() {
  exits 0 "${run[@]}" --chaos=1 -- scenarios last-wqe
  output_is "last WQE reached, 101"
}

test_the_printed_seed_repeats_a_run() {
  exits 0 "${run[@]}" --chaos scenarios junk
  local first seed
  first=$(output)
  seed=$(sed -n 's/.*repeat it with --chaos=//p' stderr)
  exits 0 "${run[@]}" --chaos="$seed" -- scenarios junk
  output_is "$first"
  exits 0 "${run[@]}" --chaos=$((seed + 1)) -- scenarios junk
  [[ $(output) != "$first" ]] || fail "another seed gave the same"
}

"test_$1"
