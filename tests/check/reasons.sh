# shellcheck shell=bash
# Every reason that the device can give is reachable, and its finding has the values.
# shellcheck source=tests/check/harness.sh
source "$(dirname "$0")/harness.sh"

# A reason, what its message must match, and the command that meets it. That is `scenarios REASON`
# if the row has none.
table="
system-call         | gives EMFILE: [a-z_]+ failed
unsupported         | lacks QPs of type RAW_PACKET
bad-value           | port_num is 7, where the device expects 1
past-limit          | max_send_sge: 1000 is more than the limit of 32 | $mistakes/refused-call
in-use              | objects that use it: 2 | $mistakes/still-in-use
wrong-state         | qp_state is RESET, where the call needs RTS | $mistakes/bad-call
missing-attribute   | lacks IBV_QP_PKEY_INDEX; it needs .*IBV_QP_PORT | $mistakes/modify-qp-attr
forbidden-attribute | has IBV_QP_SQ_PSN, which is not allowed here; it may have .*IBV_QP_PORT
foreign-object      | ibv_create_qp .* different contexts
parents-object      | the context belongs to the parent | $mistakes/fork
queue-full          | room for 16 receives, and this would make 17
unknown-key         | rkey 0x1234 is the key of no region
other-pd            | the lkey belongs to PD [0-9]+, and the queue to PD [0-9]+
out-of-range        | ends 96 bytes past its region | $mistakes/remote-access
region-access       | needs REMOTE_WRITE, and the rkey allows LOCAL_WRITE
qp-access           | needs REMOTE_WRITE, and the target QP's qp_access_flags are REMOTE_READ
unmapped            | the page at addr 0x[0-9a-f]+000
misaligned          | remote_addr is 0x[0-9a-f]+4, .* align with 0x8 | $mistakes/failed-request
bad-length          | length is 4, where 8 is allowed
mtu-mismatch        | path_mtu is 512 bytes, and the other end takes 1024
receive-too-short   | has 100 bytes, and the receive has room for 64 | $mistakes/receive-too-short
no-receive          | SEND of 64 bytes failed: no receive | $mistakes/no-receive-posted
cq-overrun          | CQ of size 1 has overrun | $mistakes/cq-overrun
no-route            | no route for a dgid of another IP version
peer-missing        | nothing answers to dest_qp_num
peer-dead           | the process behind dest_qp_num has ended
peer-not-ready      | qp_state is INIT, and must be RTR or later
peer-mismatch       | dest_qp_num is 0x5, where this QP needs 0x[0-9a-f]+
psn-mismatch        | sq_psn is 0x64, and the peer expects 0x0 | $mistakes/peer-mismatch
qkey-mismatch       | qkey is 0x8, and the receiver's is 0x7
no-answer           | no answer came from dest_qp_num | --fault drop scenarios impatient
nak                 | refused it with NAK syndrome 0x61 | --wire $mistakes/receive-too-short
injected            | ibv_alloc_pd gives ENOSPC | --fault ibv_alloc_pd=ENOSPC scenarios impatient
other-qp            | window that QP 0x[0-9a-f]+ bound, and came to QP 0x[0-9a-f]+
no-window           | local invalidation failed: the key to invalidate is that of no type 2 window
no-xrc-srq          | remote_srqn 0x0 is the number of no SRQ
no-object           | ibv_dereg_mr gives ENOENT: the mr is null or destroyed
"

test_each_is_reachable() {
  local reason message command reasons
  reasons=$(sed -n '/^enum class Reason/,/^}/s/^  k\([A-Za-z]*\),.*/\1/p' \
    "$source_dir/src/base/fault.hpp" | sed 's/\B[A-Z]/-&/g; /^\(None\|Reserved\)$/d' | tr '[:upper:]' '[:lower:]')
  (($(wc -w <<<"$reasons") >= 34)) || fail "the list of reasons is short"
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
