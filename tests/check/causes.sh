# shellcheck shell=bash disable=SC2016 # The variables in single quotes are jq's.
# A finding names the true cause: the counts, the objects, and the places that made them.
# shellcheck source=tests/check/harness.sh
source "$(dirname "$0")/harness.sh"

# says RULE LEVEL MESSAGE [FILTER]: expects a finding with that rule, level and message, which also
# passes the jq filter.
says() {
  reported '.rule == $rule and .level == $level and (.message | test($message)) and '"${4-true}" \
    --arg rule "$1" --arg level "$2" --arg message "$3"
}

# shows ACTION FUNCTION: a filter for a finding that has this function in that action's stack.
shows() { echo "any(.details[]; .action == \"$1\" and any(.stack[]; .function == \"$2\"))"; }
has_detail() { echo "any(.details[]; .label == \"$1\" and (.text | test(\"$2\")))"; }

# hangs SCENARIO [OPTION]: runs it until it draws a note, and then ends it as a time limit would.
hangs() {
  rm -f report
  start "${checked[@]}" "${@:2}" -- scenarios "$1"
  eventually test -s report
  stop
}

test_a_cq_that_was_never_armed() {
  hangs never-armed
  says wait-unarmed note "holds 1 completion, and was never armed or polled" \
    "$(shows created open_device)"
  says wait-unarmed error "never armed or polled.*until the process ended"
}

test_a_wait_that_ends_is_no_error() {
  local scenario
  mkfifo input
  for scenario in polls-late arms-late acknowledges-late; do
    rm -f report
    exec 3<>input
    "${checked[@]}" -- scenarios $scenario <input >stdout 2>stderr 3>&- &
    eventually test -s report
    exec 3>&-
    ! wait $! || fail "$scenario did not fail"
    error_has '^hostverbs: 0 errors, 1 note$'
  done
}

test_completions_that_a_sleeper_has_left() {
  hangs partial-drain
  says missed-notification note "holds 3 completions" \
    "$(shows armed partial_drain) and $(shows created open_device)"
  says missed-notification error "holds 3 completions.*until the process ended"
}

test_receives_that_a_reset_has_discarded() {
  local link
  for link in --wire=0 --wire; do
    hangs reset-receives "$link"
    says no-receive-posted error "for ever.* reset of the peer's QP discarded its 3 receives" \
      "$(shows reset reset_receives) and ($(has_detail help rnr_retry) | not)"
  done
}

test_wire_on_one_side() {
  local type
  for type in rc ud; do
    exits 66 "${checked[@]}" -- scenarios "one-sided-wire-$type"
    says peer-mismatch error "this process has --wire or --pcap, and its peer .* lacks the option"
  done
  exits 66 "${checked[@]}" -- scenarios one-sided-wire-rc
  says peer-mismatch note "lacks the option" "$(shows 'taken to RTR' one_sided_wire)"
}

test_users_of_an_object() {
  exits 0 "${checked[@]}" -- "$mistakes/still-in-use"
  says still-in-use note ": 1 QP still uses the CQ$" "$(shows created remake_qp)"
  exits 0 "${checked[@]}" -- scenarios in-use
  says still-in-use note ": 1 QP and 3 regions still use the PD$" "$(shows created in_use)"
  exits 0 "${checked[@]}" -- scenarios rare-users
  says still-in-use note ": 2 QPs and 1 SRQ still use the XRC domain$"
  says still-in-use note ": 1 parent domain still uses the PD$"
  says still-in-use note ": 1 memory window still uses the region$" "$(shows created rare_users)"
}

test_arguments_that_are_no_objects() {
  exits 66 "${checked[@]}" -- scenarios xrc-srq-without-domain
  says bad-call error "cannot take a null xrcd$" '(.details | length) == 1'
  exits 66 "${checked[@]}" -- scenarios strays
  says bad-call error "^ibv_create_qp .* the argument 0x[0-9a-f]+ is not an ibv_cq"
  says bad-call error "^ibv_alloc_pd .* a null pointer, and not an ibv_context"
  says bad-call error "^ibv_create_qp .* a null send_cq"
  says bad-call error "^ibv_reg_mr .* lacks LOCAL_WRITE, without which no device"
}

test_where_a_limit_comes_from() {
  exits 0 "${checked[@]}" --like e810 -- scenarios past-limit
  says refused-call note "max_recv_sge is 1000, and can be at most 6" \
    "$(has_detail limit 'max_sge of ibv_query_device; --like')"
  exits 0 "${checked[@]}" -- scenarios queue-full
  says refused-call note "full" "$(has_detail limit max_recv_wr) and $(shows created remake_qp)"
}

test_the_sink_of_a_read_on_iwarp() {
  exits 66 "${checked[@]}" --like iwarp -- scenarios local-sink
  says local-access error "READ .* lacks REMOTE_WRITE, which iWARP needs" \
    "$(shows registered local_sink)"
}

test_a_hole_in_the_gid_table() {
  exits 1 "${checked[@]}" --like connectx -- scenarios gid-hole
  error_has "note.refused-call.: ibv_query_gid gives ENODATA: index 7 of the GID table is empty"
  error_has "may have holes"
}

test_the_sge_that_failed() {
  local link
  for link in --wire=0 --wire; do
    exits 66 "${checked[@]}" "$link" -- scenarios second-sge
    says local-access error "ends 4 bytes past its region" "$(has_detail sge 'sg_list.1.')"
  done
}

test_the_verdict_on_a_receive_reaches_its_sender() {
  exits 66 "${checked[@]}" --wire -- "$mistakes/receive-too-short"
  says receive-too-short error "^SEND .* room for 64" "($(has_detail help GRH) | not)"
  says receive-too-short error "^a receive .* room for 64"
}

"test_$1"
