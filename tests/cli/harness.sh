# shellcheck shell=bash
# Checks for the command's tests. A suite defines test_NAME functions, and ends with: "test_$1".
set -euo pipefail

unset LD_PRELOAD ASAN_OPTIONS "${!HOSTVERBS_@}"
export LC_ALL=C
# The shell and its utilities leak, and a sanitized build would blame them.
export LSAN_OPTIONS=detect_leaks=0

BUILD_DIR=$(realpath "$BUILD_DIR")
PATH=$BUILD_DIR/bin:$PATH
scratch=$(realpath "$(mktemp -d)")
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

fail() {
  echo "FAILED: $*"
  tail -n 40 "$scratch"/std{out,err}
  exit 1
}

skip() {
  echo "skipped: $*"
  exit 77
}

# A sanitized build preloads its runtime, and reserves terabytes of address space.
skip_if_sanitized() { [[ -z $SANITIZE ]] || skip "not possible in a sanitized build"; }

# exits STATUS COMMAND...: runs the command, and keeps its output for the checks below.
exits() {
  local expected=$1 status=0
  shift
  "$@" >"$scratch/stdout" 2>"$scratch/stderr" || status=$?
  ((status == expected)) || fail "$*: status $status, not $expected"
}

output() { cat "$scratch/stdout"; }
output_is() { [[ $(output) == "$1" ]] || fail "the output is not: $1"; }
output_has() { grep -Eq -- "$1" "$scratch/stdout" || fail "no line matches: $1"; }

# refuses STATUS TEXT COMMAND...: the command's only output is one line of error that holds TEXT.
refuses() {
  exits "$1" "${@:3}"
  output_is ""
  [[ $(wc -l <"$scratch/stderr") == 1 ]] || fail "the error is not one line"
  [[ $(<"$scratch/stderr") == "hostverbs: "*"$2"* ]] || fail "the error does not say: $2"
}

# copy_tree FOLDER: a second installation.
copy_tree() {
  mkdir -p "$1/bin" "$1/lib"
  cp "$BUILD_DIR/bin/hostverbs" "$1/bin"
  cp -r "$BUILD_DIR/lib/hostverbs" "$1/lib"
}
