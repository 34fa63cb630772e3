# shellcheck shell=bash
# rdma_core.sh: the tools of whichever rdma-core is first on PATH. CI has its own tests for Debian's.
# shellcheck source=tests/clients/harness.sh
source "$(dirname "$0")/../clients/harness.sh"

# pair PATTERN COMMAND SERVER_WORDS CLIENT_WORDS
# shellcheck disable=SC2206 # The words are split on purpose.
pair() {
  echo "$2 $4"
  local port
  port=$(free_port)
  server=("${on_device[@]}" $2 -p "$port" $3)
  client=("${on_device[@]}" $2 -p "$port" $4)
  run_pair "$port"
  grep -Eq -- "$1" client.log || fail "no line of the client's matches: $1"
  ! grep -q "invalid data" ./*.log || fail "the data changed on the way"
}

"${on_device[@]}" ibv_devices | grep -q hostverbs0 || fail "ibv_devices"
"${on_device[@]}" ibv_devinfo -v >devinfo.log
grep -q "::ffff:127.0.0.1, RoCE v2" devinfo.log || fail "ibv_devinfo"

for command in ibv_{rc,uc,ud,srq}_pingpong{," -e"} "ibv_rc_pingpong -N"; do
  pair "^600 iters in" "$command -g 0 -n 600 -c" "" 127.0.0.1
done

pair_ready=cm_listens
pair "rdma-ping-49:" "rping -a 127.0.0.1 -C 50 -V" -s "-c -v"
pair "return status 0" ucmatose "-b 127.0.0.1" "-s 127.0.0.1"
