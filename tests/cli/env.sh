# shellcheck shell=bash
# hostverbs env.
# shellcheck source=tests/cli/harness.sh
source "$(dirname "$0")/harness.sh"

test_has_the_effect_of_run() {
  local options=(--address 127.0.0.1 --memory=copy) expected
  local show=(printenv LD_PRELOAD ASAN_OPTIONS HOSTVERBS_ADDRESS HOSTVERBS_MEMORY)
  expected=$(hostverbs run "${options[@]}" -- "${show[@]}")
  exits 0 sh -c "$(hostverbs env "${options[@]}"); ${show[*]}"
  output_is "$expected"
}

test_twice_is_the_same_as_once() {
  local once
  once=$(hostverbs env)
  eval "$once"
  exits 0 hostverbs env
  output_is "$once"
}

test_quotes_what_the_shell_would_read() {
  local folder="it's\"\`x\`;\$(y)\\*"
  copy_tree "$folder"
  exits 0 sh -c "$("./$folder/bin/hostverbs" env); printenv LD_PRELOAD"
  [[ $(output) == *"$scratch/$folder/lib/hostverbs/libibverbs.so.1:"* ]] || fail "the path changed"
}

test_reports_a_failed_write() {
  refuses 125 "cannot write" sh -c 'hostverbs env >/dev/full'
}

"test_$1"
