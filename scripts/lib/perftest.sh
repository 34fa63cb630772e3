# shellcheck shell=bash
# Times perftest on the device, for the demo and the benchmark.

# shellcheck source=scripts/lib/pair.sh
source "$(dirname "${BASH_SOURCE[0]}")/pair.sh"

# The server runs on the first of these, and the client on the last.
mapfile -t cpus < <(allowed_cpus | sed -n 1,2p)

perftest_options=()

# time_perftest PROGRAM BYTES ITERATIONS [DEVICE_OPTION]...: sets `time` to the mean nanoseconds per
# operation, or to 0 if perftest could not calibrate its clock. Its median is rounded to 10 ns.
time_perftest() {
  local port figure=latency options=("${perftest_options[@]}")
  port=$(free_port) || return
  [[ $1 == *_lat ]] || figure=message_rate options+=(--noPeak)
  [[ $1 == ib_atomic_* ]] || options+=(-s "$2")
  local command=("$BUILD_DIR/bin/hostverbs" run --address 127.0.0.1 "${@:4}" --
    "$1" -F -p "$port" -n "$3" "--output=$figure" "${options[@]}")
  server=(taskset -c "${cpus[0]}" "${command[@]}")
  client=(taskset -c "${cpus[-1]}" "${command[@]}" 127.0.0.1)
  run_pair "$port" || return

  # The figure is in microseconds, or in millions of operations a second.
  # shellcheck disable=SC2034 # The result.
  time=$(LC_ALL=C awk -v figure="$figure" '
    /^ *[0-9.]+ *$/ && $1 > 0 { time = figure == "latency" ? $1 * 1000 : 1000 / $1 }
    END { print time + 0 }' "${scratch:?}/client.log")
}
