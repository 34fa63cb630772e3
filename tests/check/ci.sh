# shellcheck shell=bash
# What a project's CI relies on: the summary, suppressions, readable stacks and the CMake package.
# shellcheck source=tests/check/harness.sh
source "$(dirname "$0")/harness.sh"

error_lacks() { ! grep -Eq -- "$1" stderr || fail "a line of the error stream matches: $1"; }

test_the_summary_counts_what_moved() {
  local link
  for link in --wire=0 --wire; do
    exits 0 "${checked[@]}" "$link" -- "$mistakes/receive-too-short" fixed
    error_has '^  2 processes opened a device, and completed 1 request \(100 bytes\) and 1 receive \(100 bytes\)$'
  done
  exits 0 "${checked[@]}" -- "$mistakes/device-unused" fixed
  error_has '^  1 process opened a device, but completed no request or receive$'
  nothing_reported
}

test_device_unused() {
  exits 0 "${checked[@]}" -- "$mistakes/device-unused"
  reported '.rule == "device-unused" and .level == "note"'
  error_has 'fallen back to TCP'
  error_has '^  no process opened a device$'
  exits 66 "${run[@]}" --deny device-unused -- "$mistakes/device-unused"
  exits 66 "${run[@]}" --deny device-unused -- env -u HOSTVERBS_DENY "$mistakes/device-unused" fixed
  exits 127 "${checked[@]}" -- no-such-program
  nothing_reported
}

test_an_inner_run_uses_the_device_for_the_outer() {
  exits 0 "${run[@]}" --deny device-unused -- "${checked[@]}" -- "$mistakes/device-unused" fixed
  [[ $(grep -c '^  1 process opened' stderr) == 2 ]] || fail "a summary lacks the process"
}

test_another_network_namespace_reaches_the_collector() {
  unshare -Urn true || skip "cannot make namespaces"
  PATH=$PATH:/usr/sbin exits 66 hostverbs run --check -- unshare -Urn sh -c \
    'ip link set lo up; in_ci --gtest_filter=*TwoPlaces; true'
  error_has '^  1 process opened'
}

test_the_report_and_the_trace_may_go_to_a_pipe() {
  { "${run[@]}" --report /dev/stdout -- "$mistakes/bad-call" 2>stderr || true; } | cat >report
  reported '.rule == "bad-call"'
  "${run[@]}" --trace /dev/stdout -- "$mistakes/receive-too-short" fixed | cat >report
  reported '.traceEvents | length > 0'
}

test_the_summary_tells_of_a_signal() {
  exits 134 "${checked[@]}" -- scenarios crash
  error_has '^  the command was killed by SIGABRT'
  exits 3 "${checked[@]}" -- sh -c 'exit 3'
  error_has '^  the command failed with status 3$'

  start "${checked[@]}" -- scenarios hung
  eventually test -s stdout
  kill -KILL "$started"
  trap 'rm -rf "$scratch"' EXIT
  eventually grep -q '^  the command was killed by SIGKILL' stderr
}

test_a_daemon_that_ends_soon_counts_for_the_status() {
  touch go
  local status=0
  "${checked[@]}" -- in_ci --gtest_filter=Daemon.* >stdout 2>stderr || status=$?
  # On a loaded machine the daemon may outlast the wait.
  ((status == 66)) || error_has 'left processes running'
  eventually grep -q 'error\[bad-call\]: 1 time' stderr
}

test_a_daemon_keeps_our_error_stream() {
  exits 0 "${checked[@]}" -- in_ci --gtest_filter=Daemon.*
  error_has 'left processes running; their findings will follow here$'
  touch go
  eventually grep -q 'last process has ended' stderr
  error_has 'made at deregister_nothing in_ci.cpp'
  reported '.rule == "bad-call"'
}

test_a_daemon_holds_no_pipe_open() {
  local log
  TMPDIR=$scratch "${run[@]}" --check -- in_ci --gtest_filter=Daemon.* 2>&1 3>&1 | cat >stderr
  log=$(sed -n 's/.*their findings will follow in //p' stderr)
  touch go
  eventually grep -q 'last process has ended' "$log"
  grep -q 'made at deregister_nothing in_ci.cpp' "$log" || fail "the log lacks the finding"
}

test_closed_input_and_output() {
  local closing
  for closing in '<&-' '>&-' '<&- >&- 2>&-'; do
    exits 66 sh -c "exec \"\$@\" $closing" sh "${checked[@]}" -- in_ci --gtest_filter=*TwoPlaces
    reported '.rule == "bad-call"'
  done
}

# suppressing STATUS ERRORS TEXT: runs a program with bad calls at two places under the suppressions
# in TEXT, and expects that exit status and that many errors.
suppressing() {
  printf '%b' "$3" >suppressions
  exits "$1" "${checked[@]}" --suppress suppressions -- in_ci --gtest_filter=*TwoPlaces
  error_has "^hostverbs: $2 errors?, 0 notes$"
  [[ $(wc -l <report) == "$2" ]] || fail "the report differs"
}

test_suppressions() {
  suppressing 66 1 'bad-call:deregister_nothing\n'
  error_has '^  suppressed: 1 time$'
  suppressing 66 1 '\xef\xbb\xbf# Why.\r\n\r\n  Bad_Call : ^dereg*thing$ \r\n'
  suppressing 66 1 '# Why.\rbad-call:deregister_nothing  # And why.\r'
  local line
  line=$(grep -n '^void deregister_nothing' "$source_dir/tests/check/in_ci.cpp" | cut -d: -f1)
  suppressing 66 1 "bad-call:^in_ci.cpp:$line$"
  suppressing 0 0 'bad-call:check/in_ci.cpp'
  suppressing 0 0 'bad-call:^in_ci$'
  suppressing 66 2 'sq-full:in_ci\nbad-call:^eregister\nbad-call:Deregister\nbad-call:dereg?ster\n'
  exits 0 "${run[@]}" --suppress <(echo 'bad-call:*') -- in_ci --gtest_filter=*TwoPlaces

  echo bad-call:TwoPlaces >suppressions
  eval "$(hostverbs env --address 127.0.0.1 --suppress suppressions)"
  exits 0 in_ci --gtest_filter=*TwoPlaces
  exits 66 in_ci --gtest_filter=*Library
}

test_bad_suppressions() {
  local -a try=(hostverbs run --suppress file -- touch started)
  refuses 2 'file": No such file' "${try[@]}"
  printf '# Fine.\nrace:x\n' >file
  refuses 2 'line 2 of' "${try[@]}"
  error_has '"race" is not a rule'
  echo fork: >file
  refuses 2 '"fork:" is not RULE:PATTERN' "${try[@]}"
  refuses 2 '"fork:" is not RULE:PATTERN' hostverbs env --suppress file
  refuses 2 'Is a directory' hostverbs run --suppress . -- touch started
  refuses 2 'larger than 1 MiB' hostverbs run --suppress /dev/zero -- touch started
  [[ ! -e started ]] || fail "the program started"
}

test_probes_show_only_if_they_may_matter() {
  local probe="in_ci --gtest_filter=Probe.*" traffic="$mistakes/receive-too-short fixed"
  exits 0 "${checked[@]}" -- sh -c "$probe; $traffic"
  error_has '^hostverbs: 0 errors, 0 notes$'
  error_has '^  not shown: 2 routine notes'
  [[ $(wc -l <stderr) == 3 ]] || fail "there is noise"
  reported '.routine and .reason == "unsupported"'

  exits 1 "${checked[@]}" -- sh -c "$probe; $traffic; false"
  error_has '^hostverbs: note\[refused-call\]: .*RAW_PACKET'
  error_has '^hostverbs: 0 errors, 2 notes$'
  exits 0 "${checked[@]}" -- sh -c "$probe"
  error_has 'max_inline_data'
  exits 66 "${run[@]}" --deny refused-call -- sh -c "$probe; $traffic"
}

test_memlock_limit_spares_an_exempt_process() {
  # CAP_IPC_LOCK is bit 14.
  (($(sed -n 's/^CapEff:\t/0x/p' /proc/self/status) >> 14 & 1)) || skip "needs CAP_IPC_LOCK"
  grep -q ' 4294967295$' /proc/self/uid_map || skip "needs the initial user namespace"
  exits 0 "${checked[@]}" -- in_ci --gtest_filter=Memlock.*
  nothing_reported
  unshare -Ur true || return 0
  exits 0 "${checked[@]}" -- unshare -Ur in_ci --gtest_filter=Memlock.*
  reported '.rule == "memlock-limit"'
}

test_stacks_are_short_and_name_the_test() {
  exits 66 "${checked[@]}" -- in_ci --gtest_filter=*Library
  error_has 'from transport::Buffer::operator\(\) in_ci.cpp:[0-9]+$'
  error_has 'from Stack_ThroughTheStandardLibrary_Test::TestBody in_ci.cpp:[0-9]+$'
  error_lacks 'std::|testing::'
  error_has '^  test +Stack.ThroughTheStandardLibrary$'
  error_has '^  command +in_ci --gtest_filter=\*Library$'
  reported '.test == "Stack.ThroughTheStandardLibrary" and (.command | startswith("in_ci --")) and
            any(.stack[].function; test("Buffer<std::map"))'
}

test_pytest_names_the_test() {
  PYTEST_CURRENT_TEST=$'test_a.py::test_b[\e] (call)' exits 66 "${checked[@]}" -- "$mistakes/bad-call"
  error_has '^  test +test_a.py::test_b\[\\x1b\] \(call\)$'
}

# In the second round the remote-memory library's package file is the one that is found.
test_the_cmake_package() {
  mkdir project
  cat >project/CMakeLists.txt <<END
cmake_minimum_required(VERSION 3.16)
project(user C)
find_package(hostverbs $VERSION REQUIRED)
enable_testing()
add_executable(program IMPORTED)
set_property(TARGET program PROPERTY IMPORTED_LOCATION "$mistakes/bad-call")
hostverbs_add_test(NAME wrong COMMAND program)
hostverbs_add_test(NAME right OPTIONS --chaos=1 --deny device-unused COMMAND program fixed)
hostverbs_add_test(NAME words COMMAND test "a;b c" = "a;b c")
add_test(NAME version COMMAND hostverbs::hostverbs --version)
END
  local component
  for component in device rpma; do
    exits 0 "$CMAKE" --install "$BUILD_DIR" --component $component --prefix "$scratch/tree"
    exits 0 "$CMAKE" -S project -B build -U hostverbs_DIR "-DCMAKE_PREFIX_PATH=$scratch/tree"
    HOSTVERBS_ADDRESS=127.0.0.1 exits 8 "${CMAKE%/*}/ctest" --test-dir build --output-on-failure
    output_has '1 tests failed out of 4'
    output_has '^  test +wrong$'
  done
  grep -Eq '^hostverbs_DIR.*/tree/lib' build/CMakeCache.txt || fail "the other file was found"
}

"test_$1"
