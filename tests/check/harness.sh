# shellcheck shell=bash disable=SC2034 # The suites read the variables.
# What the suites of the checker share, beside the command's harness.
source_dir=$(realpath "$(dirname "${BASH_SOURCE[0]}")/../..")
# shellcheck source=tests/cli/harness.sh
source "$source_dir/tests/cli/harness.sh"

mistakes=$BUILD_DIR/examples/mistakes
PATH=$BUILD_DIR/tests/check:$PATH
run=(hostverbs run --address 127.0.0.1)
checked=("${run[@]}" --report report)
# These suites start hundreds of programs, and TSan would sleep for a second at the end of each. It
# would also kill a daemon that opens the device after its parent has.
export TSAN_OPTIONS=atexit_sleep_ms=0:die_after_fork=0:${TSAN_OPTIONS-}
: >stdout
: >stderr

# eventually COMMAND...: waits for up to 30 s until the command succeeds.
eventually() {
  local tries
  for ((tries = 0; tries < 1500; ++tries)); do
    "$@" && return
    sleep 0.02
  done
  fail "it never held: $*"
}

# start COMMAND...: runs it in the background until `stop`, or the end of the test.
start() {
  "$@" >stdout 2>stderr &
  started=$!
  trap 'kill -KILL $started 2>/dev/null; rm -rf "$scratch"' EXIT
}

stop() {
  kill "$started"
  wait "$started" || true
  trap 'rm -rf "$scratch"' EXIT
}

# reported FILTER [JQ_OPTION]...: some finding passes the filter.
reported() { gojq -es "${@:2}" "any($1)" report >/dev/null || fail "no finding has: $1 ${*:2}"; }
nothing_reported() { [[ ! -s report ]] || fail "there is a finding"; }
error_has() { grep -Eq -- "$1" stderr || fail "no line of the error stream matches: $1"; }
