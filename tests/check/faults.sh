# shellcheck shell=bash
# --fault, but for power loss, which tests/rpma has.
# shellcheck source=tests/check/harness.sh
source "$(dirname "$0")/harness.sh"

# gives SPEC SCENARIO OUTPUT [OPTION]...
gives() {
  exits 0 "${run[@]}" --fault "$1" "${@:4}" -- scenarios "$2"
  output_is "$3"
}

repeat() { printf "%$2s" | tr ' ' "$1"; }

test_verbs() {
  gives ibv_query_qp=ENOSPC calls "$(repeat x 40)"
  gives " IBV_Query_QP = enospc @ 3 , " calls "..x$(repeat . 37)"
  gives ibv_query_qp=28@3+ calls "..$(repeat x 38)"
  gives ibv_query_qp=ENOSPC@100s calls "$(repeat . 40)"
  gives ibv_query_qp=ENOSPC@0ms calls "$(repeat x 40)"
  gives ibv_query_qp=ENOSPC@1 calls "x?$(repeat . 38)" --fault ibv_query_qp=EIO@2
}

test_a_chance_follows_its_seed() {
  exits 0 "${run[@]}" --fault ibv_query_qp=ENOSPC@50%,seed=4 -- scenarios calls
  local first
  first=$(output)
  output_has '^(\.*x){10,30}\.*$'
  gives ibv_query_qp=ENOSPC@50%,seed=4 calls "$first"
  exits 0 "${run[@]}" --fault ibv_query_qp=ENOSPC@50%,seed=5 -- scenarios calls
  [[ $(output) != "$first" ]] || fail "another seed gave the same"
}

# 10 is REM_ACCESS_ERR, 12 is RETRY_EXC_ERR, and 5 is a flush.
test_statuses() {
  local link
  for link in --wire=0 --wire; do
    gives request=retry_exc_err@3 statuses "0 0 12 5 " "$link"
    gives read=IBV_WC_REM_ACCESS_ERR statuses "0 10 5 5 " "$link"
    gives write=RETRY_EXC_ERR@2 statuses "0 0 0 12 " "$link" --report report
    reported '.rule == "injected-fault" and .level == "note"'
  done
}

test_rc_survives_a_bad_network() {
  gives drop@1%,duplicate@10%,reorder@5%,delay=2ms@2% reliable "$(seq 0 199)" <<<200
}

test_ud_shows_what_befell_its_packets() {
  gives drop@3 datagrams "$(seq 0 199 | sed 3d)" <<<199
  gives duplicate@3 datagrams "$(seq 0 199 | sed 3p)" <<<201
  exits 0 "${run[@]}" --fault delay=1s@1 -- scenarios datagrams <<<200
  [[ $(head -1 stdout) == 1 && $(sort -n stdout) == "$(seq 0 199)" ]] || fail "0 was not delayed"
}

test_port_down() {
  gives port-down=20ms@1 port-down "port error, port active, 0"
  gives port-down=20ms@1 port-down "port error, port active, 0" --wire
}

test_multicast_is_refused_among_packets() {
  gives drop@1% multicast "Operation not supported"
  gives ibv_resize_cq=ENOMEM multicast Success
}

test_device_fatal() {
  gives device-fatal@1 device-fatal "local catastrophic error, 5, Input/output error, 0"
}

test_bad_specs() {
  bad() { refuses 2 "$2" hostverbs run --fault "$1" -- touch started; }
  bad drop,dorp@5% 'in "dorp@5%": "dorp" is not a fault or a verb'
  error_has 'drop, duplicate, '
  bad ibv_reg=ENOMEM '"ibv_reg" is not a verb that can be made to fail'
  error_has 'ibv_reg_mr, '
  bad ibv_reg_mr 'it needs a value, as in ibv_reg_mr=ENOMEM'
  bad ibv_reg_mr=ENOPE '"enope" is not an errno'
  bad send=success '"success" is not the status of a failure'
  bad drop=5% 'drop takes no value'
  bad drop@101% '"101%" does not say when'
  bad drop@0 '"0" does not say when'
  bad delay=soon '"soon" is not a time'
  [[ ! -e started ]] || fail "the program started"
}

"test_$1"
