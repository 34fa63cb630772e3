# shellcheck shell=bash
# Each rule fires on its example in examples/mistakes, and is silent on the fix.
# shellcheck source=tests/check/harness.sh
source "$(dirname "$0")/harness.sh"

# The rules in the report, apart from one that $beside names.
# shellcheck disable=SC2016 # The variable is jq's.
rules_fired() { gojq -r --arg beside "${beside-}" 'select(.rule != $beside).rule' report | sort -u; }

# fires RULE LEVEL MESSAGE [hangs]: on both links. Other rules stay silent, and so does the fix
# under chaos.
fires() {
  local link status=0
  [[ $2 == note ]] || status=66
  for link in --wire=0 --wire; do
    if [[ ${4-} ]]; then
      rm -f report
      start "${checked[@]}" "$link" -- "$mistakes/$1"
      eventually test -s report
      stop
    else
      exits $status "${checked[@]}" "$link" -- "$mistakes/$1"
    fi
    # shellcheck disable=SC2016 # The variables are jq's.
    reported '.level == $level and (.message | test($message)) and
              any(.details[].stack[]; .file // "" | endswith($rule + ".c"))' \
      --arg rule "$1" --arg level "$2" --arg message "$3"
    error_has "^hostverbs: $2\[$1\]: "
    [[ $(rules_fired) == "$1" ]] || fail "another rule fired"
    exits 0 "${checked[@]}" "$link" -- "$mistakes/$1" fixed
    [[ -z $(rules_fired) ]] || fail "the fix draws a finding"
    exits 0 "${checked[@]}" "$link" --chaos=1 -- "$mistakes/$1" fixed
    [[ -z $(rules_fired) ]] || fail "the fix draws a finding"
  done
}

test_sq_unsignaled_full() { fires sq-unsignaled-full error "depth 16 is full; none .* signaled"; }
test_sq_full() { fires sq-full note "ENOMEM.* [0-9]+ in flight, [0-9]+ done but not polled"; }
test_reposted_list() { beside=sq-full fires reposted-list error "its head, .* first 16 "; }
test_stale_completions() { fires stale-completions note "destroyed with 2 unpolled completions"; }
test_cq_overrun() { fires cq-overrun error "size 1 has overrun; .* hold 16 requests"; }
test_no_receive_posted() { fires no-receive-posted error "SEND of 64 bytes .* no receive"; }
test_receive_too_short() { fires receive-too-short error "100 bytes, .* room for 64"; }
test_remote_access() { fires remote-access error "WRITE of 4096 bytes ends 96 bytes past its"; }
test_local_access() { fires local-access error "is the rkey of its region"; }
# Another thread's mmap may take the place of the pages.
test_unmapped() { fires unmapped-while-registered error "page at 0x.* was (unmapped|replaced)"; }
test_unacked_events() { fires unacked-events error "ibv_destroy_cq is stuck on 1 CQ event" hangs; }
test_wait_unarmed() { fires wait-unarmed error "1 CQ, and none armed" hangs; }
test_missed_notification() { fires missed-notification note "holds 1 completion from" hangs; }
test_peer_mismatch() { fires peer-mismatch error "sq_psn is 0x64, and the peer expects 0x0"; }
test_peer_lost() { fires peer-lost note "no QP has the number"; }
test_mtu_mismatch() { fires mtu-mismatch error "path_mtu is (512|1024) bytes, and the peer's"; }
test_missing_grh() { fires missing-grh note "has no GRH"; }
test_roce_v1_gid() { HOSTVERBS_LIKE=connectx fires roce-v1-gid note "names a RoCE v1 GID"; }
test_modify_qp_attr() { fires modify-qp-attr error "RESET to INIT .* lacks IBV_QP_PKEY_INDEX;"; }
test_missing_fence() { fires missing-fence note "unfenced RDMA WRITE .* earlier RDMA READ"; }
test_srq_last_wqe() { fires srq-last-wqe note "with 1 unpolled receive"; }
test_memlock_limit() { fires memlock-limit note "65536 bytes .* RLIMIT_MEMLOCK is 32768"; }
test_fork() { fires fork error "ibv_alloc_pd .* belongs to the parent"; }
test_still_in_use() { fires still-in-use note "ibv_destroy_cq gives EBUSY"; }
test_bad_call() { fires bad-call error "ibv_post_send gives EINVAL: qp_state is RESET"; }
test_refused_call() { fires refused-call note "max_send_sge is 1000, and can be at most 32"; }
test_failed_request() { fires failed-request error "is 0x.*4, which is not a multiple of 8"; }
test_connection_failed() { fires connection-failed note "REJECTED: nobody listens"; }
test_send_buffer_changed() { fires send-buffer-changed error "changed before the request"; }
test_use_after_free() {
  skip_if_sanitized
  fires use-after-free error "WRITE of 4000 bytes .* in a heap block that has been freed"
}
test_read_target_changed() { fires read-target-changed error "READ of 64 bytes .* changed before"; }
test_objects_piled_up() { fires objects-piled-up note "^200 ibv_mr objects from one place"; }
test_fork_shared_page() { fires fork-shared-page note "shares its page at 0x.* with other data"; }

test_extra_acks() {
  fires extra-acks error "ibv_destroy_cq would hang .* 1 CQ event more than it fetched"
  exits 66 "${checked[@]}" -- "$mistakes/extra-acks"
  error_has 'note.extra-acks.: ibv_ack_cq_events .* more events than this CQ gave: 2, with 1 '
}

test_rd_atomic_mismatch() {
  fires rd-atomic-mismatch error "3 reads and atomics may be in flight"
  exits 66 "${checked[@]}" -- "$mistakes/rd-atomic-mismatch"
  error_has "note.rd-atomic-mismatch.: .* max_rd_atomic is 4, .* max_dest_rd_atomic is only 2"
}

test_every_rule_has_an_example_and_a_section() {
  local rule rules
  exits 2 hostverbs run --deny none -- true
  rules=$(sed 's/.*: //' stderr | grep -Eo '[a-z]+(-[a-z0-9]+)+|fork')
  (($(wc -w <<<"$rules") >= 27)) || fail "the list of rules is short"
  for rule in $rules; do
    grep -qF "| \`$rule\` |" "$source_dir/docs/checker.md" || fail "the manual lacks $rule"
    [[ $rule == injected-fault || $rule == device-unused || $rule == failed-under-chaos ]] ||
      grep -q "fires $rule " "$source_dir"/tests/check/*.sh ||
      fail "$rule has no example"
  done
}

# milder SCENARIO RULE MESSAGE: the rule gives only a note.
milder() {
  exits 0 "${checked[@]}" -- scenarios "$1"
  reported ".rule == \"$2\" and .level == \"note\" and (.message | test(\"$3\"))"
}

test_notes_for_what_may_be_harmless() {
  milder rnr-retry no-receive-posted "had to wait"
  milder outrun-receiver no-receive-posted "no receive was posted"
  milder reuse-after-reply send-buffer-changed "something came from the peer"
  milder unmap-then-deregister unmapped-while-registered "deregistered after"
}

test_only_a_deliberate_rejection_is_routine() {
  exits 0 "${checked[@]}" -- scenarios declined
  reported '.rule == "connection-failed" and .routine'
  exits 0 "${checked[@]}" -- scenarios never-connected
  reported '.rule == "stale-completions" and .routine'
  exits 0 "${checked[@]}" -- "$mistakes/connection-failed"
  reported '.rule == "connection-failed" and (.routine | not)'
}

test_no_false_errors() {
  exits 0 "${checked[@]}" --chaos=1 -- scenarios far-fence
  nothing_reported
  exits 0 "${checked[@]}" -- scenarios poll-then-arm
  nothing_reported
}

test_replaced_pages() {
  exits 66 "${checked[@]}" -- scenarios replaced
  reported '.rule == "unmapped-while-registered" and (.message | test("was replaced"))'
}

test_a_deregistered_key_shows_where() {
  local link
  for link in --wire=0 --wire; do
    exits 66 "${checked[@]}" "$link" -- scenarios deregistered
    reported '.process == "client" and (.message | test("has been deregistered")) and
              any(.details[]; .action == "deregistered" and .stack[0].function == "deregistered")'
  done
}

test_unacked_async_and_cm_events() {
  local kind
  for kind in asynchronous CM; do
    rm -f report
    start "${checked[@]}" -- scenarios "unacked-$kind"
    eventually grep -qs unacked-events report
    stop
    reported ".rule == \"unacked-events\" and (.message | test(\"stuck on 1 $kind event\"))"
  done
}

"test_$1"
