# shellcheck shell=bash
# Runs a server and its client on loopback, for the demo, the benchmark and the client tests.
# The caller sets `scratch` to a folder for the logs, and calls stop_pair when it exits.

pair_seconds=120
pair_pids=()

# How a server shows that it is ready, as a command that takes the port.
pair_ready=tcp_listens

# tcp_socket PORT STATE: whether the port has a socket in that state, a pattern of two hex digits.
tcp_socket() {
  grep -Eqs "^ *[0-9]+: [0-9A-F]+:$(printf %04X "$1") [0-9A-F:]+ $2 " /proc/net/tcp{,6}
}

# A trial connection would not do, as these servers accept only one.
tcp_listens() { tcp_socket "$1" 0A; }

# The CM holds a port by a socket's name. A request that comes just before rdma_listen is repeated.
cm_listens() { grep -Eq "@hostverbs/port/[0-9a-f]+/$1/" /proc/net/unix; }

# For a server that has no port, and whose client gives it time.
has_started() { ((${#pair_pids[@]} > 0)); }

# Prints an unused port, from below the range that Linux gives to outgoing connections.
free_port() {
  local port tries
  for ((tries = 0; tries < 100; ++tries)); do
    port=$((20000 + RANDOM % 12000))
    tcp_socket "$port" .. || cm_listens "$port" || { echo "$port" && return; }
  done
  echo "found no free port" >&2
  return 1
}

# Prints the CPUs that this process may use, one a line.
allowed_cpus() {
  local range
  for range in $(sed -n 's/^Cpus_allowed_list://p' /proc/self/status | tr , ' '); do
    seq "${range%-*}" "${range#*-}"
  done
}

stop_pair() {
  ((${#pair_pids[@]} > 0)) || return 0
  kill "${pair_pids[@]}" 2>/dev/null || true
  wait "${pair_pids[@]}" 2>/dev/null || true
  pair_pids=()
}

# start_side NAME COMMAND...
start_side() {
  timeout --kill-after=5 "$pair_seconds" "${@:2}" </dev/null &>"${scratch:?}/$1.log" &
  pair_pids+=($!)
}

pair_failed() {
  stop_pair
  echo "$1" >&2
  tail -v -n 40 "$scratch"/{server,client}.log >&2
  return 1
}

# finish_side NAME: waits for the side that was started last, and fails unless it succeeded.
finish_side() {
  local status=0
  wait "${pair_pids[-1]}" || status=$?
  unset 'pair_pids[-1]'
  ((status != 124)) || pair_failed "the $1 did not finish in $pair_seconds s" || return
  ((status == 0)) || pair_failed "the $1 failed with status $status"
}

# start_server PORT: starts the command in the array `server`, and waits until it is ready.
# shellcheck disable=SC2154 # The caller sets the array.
start_server() {
  : >"$scratch/server.log"
  : >"$scratch/client.log"
  ! "$pair_ready" "$1" || pair_failed "port $1 is taken by another program" || return

  start_side server "${server[@]}"
  # The server's time limit bounds this loop.
  until "$pair_ready" "$1"; do
    kill -0 "${pair_pids[0]}" 2>/dev/null || pair_failed "the server never listened" || return
    sleep 0.005
  done
}

# run_pair PORT: runs the commands in the arrays `server` and `client`, and succeeds if both do.
# Their output is in $scratch/server.log and $scratch/client.log.
# shellcheck disable=SC2154 # The caller sets the arrays.
run_pair() {
  start_server "$1" || return
  start_side client "${client[@]}"
  finish_side client && finish_side server
}
