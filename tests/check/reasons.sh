# shellcheck shell=bash
# Every reason that the device can give is reachable, and its finding has the values.
# shellcheck source=tests/check/harness.sh
source "$(dirname "$0")/harness.sh"

# A reason, what its message must match, and the command that meets it. That is `scenarios REASON`
# if the row has none.
table="
system-call         | gives EMFILE: [a-z_]+ failed
unsupported         | does not support QPs of type RAW_PACKET
bad-value           | port_num is 7, and must be 1
past-limit          | max_send_sge is 1000, and can be at most 32 | $mistakes/refused-call
in-use              | 1 QP still uses the CQ | $mistakes/still-in-use
wrong-state         | qp_state is RESET, and the call needs RTS | $mistakes/bad-call
missing-attribute   | lacks IBV_QP_PKEY_INDEX; it needs .*IBV_QP_PORT | $mistakes/modify-qp-attr
forbidden-attribute | has IBV_QP_SQ_PSN, which is not allowed here; it may have .*IBV_QP_PORT
foreign-object      | ibv_create_qp .* different contexts
parents-object      | the context belongs to the parent | $mistakes/fork
queue-full          | the queue is full, with 16 receives
unknown-key         | rkey 0x1234 is not the key of any region
other-pd            | the lkey belongs to PD [0-9]+, and the queue to PD [0-9]+
out-of-range        | ends 96 bytes past its region | $mistakes/remote-access
region-access       | needs REMOTE_WRITE, and the region of its rkey has LOCAL_WRITE
qp-access           | needs REMOTE_WRITE, and the target QP's qp_access_flags are REMOTE_READ
unmapped            | the page at 0x[0-9a-f]+000
misaligned          | remote_addr is 0x[0-9a-f]+4, which is not a multiple of 8 | $mistakes/failed-request
bad-length          | length is 4 bytes, and must be 8
mtu-mismatch        | path_mtu is 512 bytes, and the peer's is 1024
receive-too-short   | has 100 bytes, and the receive has room for 64 | $mistakes/receive-too-short
no-receive          | SEND of 64 bytes failed: no receive | $mistakes/no-receive-posted
cq-overrun          | CQ of size 1 has overrun | $mistakes/cq-overrun
no-route            | no route for a dgid of another IP version
peer-missing        | no QP has the number in dest_qp_num
peer-dead           | the peer's process has ended
peer-not-ready      | the peer's QP is in INIT, where it takes no requests
peer-mismatch       | dest_qp_num is 0x5, and this QP needs it to be 0x[0-9a-f]+
psn-mismatch        | sq_psn is 0x64, and the peer expects 0x0 | $mistakes/peer-mismatch
qkey-mismatch       | qkey is 0x8, and the receiver's qkey is 0x7
no-answer           | the peer did not answer | --fault drop scenarios impatient
nak                 | refused it with NAK syndrome 0x61 | --fault delay=1us $mistakes/receive-too-short
injected            | ibv_alloc_pd gives ENOSPC | --fault ibv_alloc_pd=ENOSPC scenarios impatient
other-qp            | window that QP 0x[0-9a-f]+ bound, and the request came to QP 0x[0-9a-f]+
no-window           | local invalidation failed: invalidate_rkey 0x[0-9a-f]+ is not the key of a type 2
no-xrc-srq          | no SRQ .* has the number 0x0 of remote_srqn
no-object           | ibv_dereg_mr gives ENOENT: the argument 0x[0-9a-f]+ is not an ibv_mr
below-limit         | cqe is -1, and must be at least 1
page-protection     | write access is asked for, and the page at 0x[0-9a-f]+ is mapped read-only
overwritten         | field of the ibv_mr at 0x[0-9a-f]+ has been overwritten
link-fault          | has cut the link | ./impaired cut
port-down           | port is down | ./impaired down
"

# The reasons' ids, each after its number.
numbered_reasons() {
  sed -n '/^enum class Reason/,/^}/s/^  k\([A-Za-z]*\),.*/\1/p' "$source_dir/src/base/fault.hpp" |
    sed 's/\B[A-Z]/-&/g' | tr '[:upper:]' '[:lower:]' | nl -v0 -w1 -s' ' | grep -Ev ' (none|reserved)$'
}

test_the_manual_lists_every_vendor_err() {
  # shellcheck disable=SC2016 # The backquotes are Markdown.
  sed -n 's/^| \([0-9]*\) | `\([a-z-]*\)` | ..*/\1 \2/p' \
    "$source_dir/docs/reasons.md" >listed
  (($(wc -l <listed) >= 40)) || fail "the list of reasons is short"
  numbered_reasons | diff - listed || fail "the manual's list differs"
}

test_each_is_reachable() {
  local reason message command reasons
  reasons=$(numbered_reasons | cut -d' ' -f2)
  (($(wc -w <<<"$reasons") >= 40)) || fail "the list of reasons is short"
  cat >impaired <<'END'
#!/bin/sh
# An address of its own keeps the setting from the runs of other tests.
exec hostverbs run --address 127.77.255.3 -- sh -c "hostverbs link 127.77.255.3 $1 && scenarios impatient"
END
  chmod +x impaired
  for reason in $reasons; do
    IFS='|' read -r _ message command < <(grep "^$reason " <<<"$table" | sed 's/ *| */|/g') ||
      fail "the table has no row for $reason"
    read -ra command <<<"${command:-scenarios $reason}"
    "${checked[@]}" "${command[@]}" >stdout 2>stderr || true
    # shellcheck disable=SC2016 # The variables are jq's.
    reported '.reason == $reason and (.message | test($message))' \
      --arg reason "$reason" --arg message "$message"
  done
}

"test_$1"
