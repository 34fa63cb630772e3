# shellcheck shell=bash
# client.sh PATTERN CLIENT [SERVER]: both commands must succeed, and a line of the client's output
# must match. Words are split at spaces, and {port} stands for the port. $PORT and $READY replace
# the free port and the test that the server is ready. With $CLIENTS, the server is one that never
# exits, and that many clients use it in turn.
# shellcheck source=tests/clients/harness.sh
source "$(dirname "$0")/harness.sh"

port=${PORT:-$(free_port)}
pair_ready=${READY:-$pair_ready}
read -ra client <<<"${2//\{port\}/$port}"
client=("${on_device[@]}" "${client[@]}")

if [[ ${3-} ]]; then
  read -ra server <<<"${3//\{port\}/$port}"
  server=("${on_device[@]}" "${server[@]}")
  if [[ ${CLIENTS-} ]]; then
    start_server "$port"
    for ((turn = 0; turn < CLIENTS; ++turn)); do
      start_side client "${client[@]}"
      finish_side client
    done
    "$pair_ready" "$port" || fail "the server has gone"
  else
    run_pair "$port"
  fi
else
  start_side client "${client[@]}"
  finish_side client
fi

grep -Eq -- "$1" client.log || fail "no line of the client's matches: $1"
# The pingpongs report wrong data, and then exit with 0.
! grep -q "invalid data" ./*.log || fail "the data changed on the way"
