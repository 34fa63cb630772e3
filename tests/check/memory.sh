# shellcheck shell=bash disable=SC2016 # The variables in single quotes are jq's.
# The rules on memory bugs, with the scenarios of memory_bugs.c.
# shellcheck source=tests/check/harness.sh
source "$(dirname "$0")/harness.sh"

links=(--wire=0 --wire)

# has_stack ACTION FUNCTION: a finding shows that function where something was done.
has_stack() {
  reported 'any(.details[]; .action == $action and any(.stack[]; .function == $function))' \
    --arg action "$1" --arg function "$2"
}

has_error() {
  reported '.rule == $rule and .level == "error" and (.message | test($message))' \
    --arg rule "$1" --arg message "$2"
}

# freed SCENARIO MESSAGE [RULE]: the error has the stacks of the free, the registration and the post.
freed() {
  local link
  skip_if_sanitized
  for link in "${links[@]}"; do
    exits 66 "${checked[@]}" "$link" -- memory_bugs "$1"
    has_error "${3-use-after-free}" "$2"
    has_stack freed "$1"
    has_stack registered register_block
    has_stack posted "$1"
  done
}

test_a_read_from_a_freed_block() { freed freed_read_source "READ of 8 bytes .* has been freed"; }
test_an_atomic_on_a_freed_block() { freed freed_word "touches 8 bytes .* has been freed"; }
test_a_send_from_a_freed_block() { freed freed_send_buffer "WRITE of 8 bytes .* has been freed"; }
test_a_block_that_realloc_moved() { freed freed_by_realloc "has been freed"; }
test_a_free_before_the_completion() { freed freed_in_flight "freed before the completion"; }
test_a_message_into_a_freed_block() { freed freed_receive "message of 64 bytes .* freed before"; }
test_a_message_into_a_reused_block() { freed reused_receive "message of 64 bytes .* freed before"; }
# Another thread's mmap may take the place of the pages.
test_a_freed_mapping() { freed freed_mapping "was (unmapped|replaced)" unmapped-while-registered; }

test_an_unmapped_buffer() {
  exits 66 "${checked[@]}" -- memory_bugs unmapped_buffer
  has_error unmapped-while-registered "page at 0x.* was unmapped"
}

test_a_double_free_still_aborts() {
  skip_if_sanitized
  ulimit -c 0
  exits 134 "${checked[@]}" -- memory_bugs freed_twice
}

# silent SCENARIO [OPTION]...: the scenario causes no finding, on any link.
silent() {
  local link
  for link in "${links[@]}"; do
    exits 0 "${checked[@]}" --allow memlock-limit "$link" "${@:2}" -- memory_bugs "$1"
    [[ -z $(gojq 'select(.rule != "memlock-limit")' report) ]] || fail "there is a finding"
  done
}

test_a_registration_cache_draws_nothing() {
  skip_if_sanitized
  silent cache
  silent same_address
  silent registered_over_freed
}

test_chaos_completes_no_write_that_has_not_landed() {
  exits 0 "${run[@]}" --chaos=1 -- memory_bugs flushed_relaxed_writes
}

test_a_qp_in_error_needs_no_buffers() {
  skip_if_sanitized
  exits 0 "${checked[@]}" -- memory_bugs stopped_first
  exits 0 "${checked[@]}" -- memory_bugs stopped_before_unmapping
  exits 0 "${checked[@]}" -- env ASAN_OPTIONS=detect_leaks=0 memory_bugs_asan stopped_first
}

test_the_device_may_change_a_buffer() {
  silent shared_result
  silent shared_result --chaos=1
}

test_a_changed_send_buffer_is_an_error_in_duplex() {
  local link
  for link in "${links[@]}"; do
    exits 66 "${checked[@]}" "$link" -- memory_bugs duplex
    has_error send-buffer-changed "changed before the request was retired$"
  done
}

test_a_result_that_overwrites_new_data() {
  exits 66 "${checked[@]}" --chaos=1 -- "$mistakes/read-target-changed"
  has_error read-target-changed "READ of 64 bytes"
}

test_chaos_fills_a_buffer_that_is_posted_again() {
  exits 0 "${run[@]}" -- "$mistakes/lucky-repost"
  exits 0 "${run[@]}" --chaos=1 -- "$mistakes/lucky-repost" fixed
  # The sender must run while the post lingers, which a busy machine may prevent now and then.
  local seed
  for seed in {1..20}; do
    "${run[@]}" --chaos="$seed" -- "$mistakes/lucky-repost" 2>stderr || break
  done
  error_has 'failed: intact == kMessages'
}

test_objects_that_end_with_their_context() {
  exits 0 "${checked[@]}" -- memory_bugs piled_up_at_close
  reported '.rule == "objects-piled-up" and (.message | test("^120 ibv_cq .* context is closed"))'
  has_stack made piled_up_at_close
}

# tool_fires RULE MESSAGE COMMAND...: under a sanitizer or valgrind, COMMAND's write past a block's
# end is that error, and its fixed form causes no finding.
tool_fires() {
  local link
  for link in "${links[@]}"; do
    exits 66 "${checked[@]}" "$link" -- "${@:3}"
    has_error "$1" "$2"
    has_stack posted client
    exits 0 "${checked[@]}" "$link" -- "${@:3}" fixed
    nothing_reported
  done
}

test_asan_sees_a_peers_write() {
  skip_if_sanitized
  tool_fires unaddressable-buffer "a peer's RDMA WRITE .* right after a heap block of 100 bytes" \
    unaddressable_asan
  exits 66 "${checked[@]}" -- unaddressable_asan
  has_stack allocated server
}

test_asan_sees_every_range() {
  skip_if_sanitized
  local scenario
  for scenario in overlong_send overlong_message freed_receive freed_in_flight freed_read_source \
    freed_word; do
    exits 66 "${checked[@]}" -- memory_bugs_asan "$scenario"
    has_error unaddressable-buffer "(right after a heap block|inside a freed)"
  done
  has_stack freed release
}

test_asan_starts_with_the_tests_own_options() {
  skip_if_sanitized
  exits 0 "${run[@]}" -- env ASAN_OPTIONS=detect_leaks=0 unaddressable_asan fixed
}

test_valgrind_sees_a_peers_write() {
  skip_if_sanitized
  command -v valgrind >/dev/null || skip "no valgrind"
  tool_fires unaddressable-buffer "a peer's RDMA WRITE .* valgrind says is not addressable" \
    valgrind --quiet "$mistakes/unaddressable-buffer"
}

test_tsan_orders_a_post_before_its_completion() {
  skip_if_sanitized
  exits 0 "${checked[@]}" -- memory_bugs_tsan handed_over
  RACE=1 "${checked[@]}" -- memory_bugs_tsan handed_over 2>stderr && fail "the race passed"
  error_has "ThreadSanitizer: data race"
}

"test_$1"
