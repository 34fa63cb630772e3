# shellcheck shell=bash
# tools.sh TOOL: workload.cpp gives right results under the tool, which finds nothing to report.
# An address of its own, since another user's test may have the UDP port of 127.0.0.1.
ADDRESS=127.9.$(($$ / 250 % 250)).$((1 + $$ % 250))
# shellcheck source=tests/clients/harness.sh
source "$(dirname "$0")/../clients/harness.sh"

unset ASAN_OPTIONS LSAN_OPTIONS TSAN_OPTIONS
cp "$BUILD_DIR"/tests/tools/{workload,workload_?san,sandbox} bin
PATH=$scratch/bin:$PATH
pair_ready=cm_listens

# pair SERVER [CLIENT]: each is the words that start the workload.
# shellcheck disable=SC2206 # The words are split on purpose.
pair() {
  local port
  port=$(free_port)
  server=("${on_device[@]}" $1 server "$ADDRESS" "$port")
  client=("${on_device[@]}" ${2-$1} client "$ADDRESS" "$port")
  run_pair "$port"
  for log in {server,client}.log; do
    [[ $(<"$log") == "All results are right" ]] || fail "$log is not that one line"
  done
}

ways=(HOSTVERBS_{MEMORY=map,MEMORY=copy,WIRE=1})
each_way() {
  local way
  for way in "${ways[@]}"; do
    echo "$way"
    pair "env $way $1"
  done
}

# allocator LIBRARY [SETTING]: the loader's complaint would show that it is missing.
allocator() { LD_PRELOAD=$1 each_way "${2-} workload"; }

case $1 in
  asan | tsan) each_way "workload_$1" ;;
  valgrind)
    # Any thread that runs until the exit, as the device's does, leaves a block "possibly lost".
    leaks="--leak-check=full --show-leak-kinds=definite --errors-for-leak-kinds=definite"
    ways=(HOSTVERBS_WIRE={0,1})
    each_way "valgrind --quiet --error-exitcode=1 $leaks workload"
    ;;
  gdb)
    # It stops all threads at each registration, and once for longer, in the middle of the traffic.
    printf '%s\n' "set breakpoint pending on" "break ibv_reg_mr" "ignore 1 1000" "tbreak fork" run \
      backtrace "shell sleep 0.1" continue >commands
    each_way "gdb -nx -batch-silent -readnever -return-child-result -x commands --args workload"
    ;;
  # These settings return freed pages to the kernel at once.
  jemalloc) allocator libjemalloc.so.2 MALLOC_CONF=dirty_decay_ms:0,muzzy_decay_ms:0 ;;
  tcmalloc) allocator libtcmalloc_minimal.so.4 TCMALLOC_AGGRESSIVE_DECOMMIT=1 ;;
  sandbox)
    each_way "sandbox workload"
    pair "sandbox workload" workload
    ;;
  *) fail "unknown tool $1" ;;
esac
