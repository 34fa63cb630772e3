# shellcheck shell=bash disable=SC2034 # The callers read the variables.
# What scripts/test and .ci/run share: running ctest, and running named steps with a summary.
# The caller has sourced project.sh.

default_run=(--label-exclude '^(slow|extra)$')

# Tests that no sanitizer runs: they repeat what other tests cover, or would take minutes.
not_under_sanitizers='^Limits\.OfTheNumber|^(Atomicity|LastByte|NoStoreIsLost)\..*\.wire$|\.copy$'

# The distribution's programs send from buffers that they receive into, which TSan reports. The
# command and the unit tests have one thread.
labels_not_under_tsan='clients|network|cli|unit'

# Drops ctest's lines about each test that passed or was skipped, which would bury the failures.
condense() {
  local line passed=0
  while IFS= read -r line; do
    case $line in
      *Test\ *\#*\ Passed\ *sec) ((++passed % 500)) || echo "$passed tests have passed" ;;
      *Test\ *\#*\*\*\*Skipped\ *sec | *\ Start\ *[0-9]:\ * | *[0-9]\ -\ *\(Skipped\)) ;;
      "The following tests did not run:")
        echo "Skipped tests are listed in $BUILD_DIR/Testing/Temporary/LastTestsDisabled.log"
        ;;
      *) printf '%s\n' "$line" ;;
    esac
  done
}

# run_ctest CTEST_OPTION...: in $BUILD_DIR. Many tests mostly wait, so two share each CPU.
run_ctest() {
  local status=0 ctest=(ctest --test-dir "$BUILD_DIR" --parallel $(($(nproc) * 2))
    --timeout 300 --no-tests=error --output-on-failure)
  say "Testing"
  if [[ -t 1 ]]; then
    "${ctest[@]}" --progress "$@" || status=$?
  else
    "${ctest[@]}" "$@" | condense || status=$?
  fi
  # A script says why it skips, which is usually a program or a privilege that the machine lacks.
  grep -as '^skipped: ' "$BUILD_DIR/Testing/Temporary/LastTest.log" | sort -u || true
  return "$status"
}

# build_preset PRESET [TARGET]...: builds one of CMakePresets.json in $BUILD_DIR-PRESET.
build_preset() {
  local BUILD_DIR=$BUILD_DIR-$1
  configure --preset "$1" && build "${@:2}"
}

# test_preset PRESET CTEST_OPTION...
test_preset() {
  local BUILD_DIR=$BUILD_DIR-$1
  run_ctest "${@:2}"
}

ctest_log_of() {
  local folder=$BUILD_DIR
  [[ $1 == release ]] || folder+=-$1
  echo "$folder/Testing/Temporary/LastTest.log"
}

# show_failures STEP: the end of what each failed test printed. A long log is read from its end.
show_failures() {
  local log
  log=$(ctest_log_of "$1")
  [[ -e $log ]] || return 0
  awk '/^[0-9]+\/[0-9]+ Test: / { name = $3; lines = 0 }
    { line[++lines] = $0 }
    /^Test (Failed|Fail Reason)/ && ++failed <= 3 {
      for (i = (lines > 36 ? lines - 35 : 1); i <= lines; ++i) print line[i]
    }
    /^Test (Failed|Fail Reason)/ { names = names " " name }
    END { if (failed) print "Failed:" names }' "$log"
}

# require_steps "KNOWN..." STEP...
require_steps() {
  local step
  for step in "${@:2}"; do
    [[ " $1 " == *" $step "* ]] || die "unknown step '$step'; there are: $1"
  done
}

# run_steps STEP...: calls the caller's run_step for every one, so that one run shows every failure.
# A step that cannot run on this machine says why, and has the status 77. `set -e` does not reach
# into run_step.
run_steps() {
  local step start status verdict failed=() summary=()
  for step; do
    say "Step: $step"
    rm -f "$(ctest_log_of "$step")"
    start=$SECONDS status=0
    (run_step "$step") </dev/null || status=$?
    case $status in
      0) verdict=passed ;;
      77) verdict=skipped ;;
      *) verdict=FAILED failed+=("$step") ;;
    esac
    summary+=("$(printf '%-13s %s in %d s' "$step" "$verdict" $((SECONDS - start)))")
  done
  for step in "${failed[@]}"; do show_failures "$step"; done
  printf '%s\n' "" "${summary[@]}"
  ((${#failed[@]} == 0))
}
