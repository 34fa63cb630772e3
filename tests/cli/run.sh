# shellcheck shell=bash
# hostverbs run.
# shellcheck source=tests/cli/harness.sh
source "$(dirname "$0")/harness.sh"

libraries=$BUILD_DIR/lib/hostverbs

# The last command printed LD_PRELOAD, and it names the file $1 once.
preloads_once() {
  [[ $(output | tr : '\n' | grep -cFx -- "$1") == 1 ]] || fail "$1 is not preloaded once"
}

test_loads_every_private_library() {
  exits 0 hostverbs run -- cat /proc/self/maps
  for library in "$libraries"/lib*; do
    grep -qF -- "$(realpath "$library")" stdout || fail "$library is not loaded"
  done
}

test_passes_on_streams_and_status() {
  exits 42 hostverbs run -- sh -c 'cat; echo error >&2; exit 42' <<<input
  output_is input
  [[ $(<stderr) == error ]] || fail "the error stream differs"
}

test_becomes_the_program_so_that_signals_reach_it() {
  hostverbs run -- readlink /proc/self >stdout &
  wait $!
  output_is $!
}

test_passes_on_arguments_untouched() {
  local words=('' 'a b' '[a,b]' '{}' ++ --help --memory=fast -- doctor) expected
  expected=$(printf '<%s>' "${words[@]}")
  exits 0 hostverbs run -- printf '<%s>' "${words[@]}"
  output_is "$expected"
  exits 0 hostverbs run --memory copy printf '<%s>' "${words[@]}"
  output_is "$expected"
}

test_runs_a_program_that_is_named_like_a_command() {
  exits 0 hostverbs run env
  output_has "^LD_PRELOAD="
}

test_options_become_variables() {
  export HOSTVERBS_MEMORY=map
  exits 0 hostverbs run --address 127.0.0.1 --memory=copy -- printenv HOSTVERBS_{ADDRESS,MEMORY}
  output_is $'127.0.0.1\ncopy'
}

test_flags_become_variables() {
  exits 0 hostverbs run --wire --doorbell -- printenv HOSTVERBS_{WIRE,DOORBELL}
  output_is $'1\n1'
  exits 0 env HOSTVERBS_WIRE=" Yes " hostverbs run -- true
  refuses 2 'HOSTVERBS_WIRE: "udp" is neither 1 nor 0' env HOSTVERBS_WIRE=udp hostverbs run -- true
}

test_capture_starts_empty_and_has_an_absolute_path() {
  echo old >"A b.pcap"
  exits 0 hostverbs run --pcap "A b.pcap" -- printenv HOSTVERBS_PCAP
  output_is "$scratch/A b.pcap"
  [[ ! -s "A b.pcap" ]] || fail "the old capture remains"
  refuses 2 "--pcap: cannot write" hostverbs run --pcap absent/x.pcap -- true
}

test_last_of_a_repeated_option_counts() {
  exits 0 hostverbs run --memory=copy --memory=map -- printenv HOSTVERBS_MEMORY
  output_is map
}

test_keeps_the_users_preloads_in_front() {
  skip_if_sanitized
  exits 0 env LD_PRELOAD="libm.so.6 libdl.so.2" hostverbs run -- printenv LD_PRELOAD
  [[ $(output) == "libm.so.6:libdl.so.2:$libraries/libibverbs.so.1:"* ]] || fail "wrong order"
}

test_nesting_changes_nothing() {
  local show=(printenv LD_PRELOAD ASAN_OPTIONS HOSTVERBS_MEMORY) once
  once=$(hostverbs run --memory=copy -- "${show[@]}")
  exits 0 hostverbs run --memory=copy -- hostverbs run -- "${show[@]}"
  output_is "$once"
}

test_innermost_installation_decides() {
  copy_tree inner
  exits 0 hostverbs run -- inner/bin/hostverbs run -- printenv LD_PRELOAD
  preloads_once "$scratch/inner/lib/hostverbs/libibverbs.so.1"
  [[ $(output) != *"$libraries"* ]] || fail "the outer libraries remain"
}

test_finds_its_libraries_through_a_link() {
  ln -s "$BUILD_DIR/bin/hostverbs" link
  exits 0 ./link run -- printenv LD_PRELOAD
  preloads_once "$libraries/libibverbs.so.1"
}

test_keeps_the_users_asan_options() {
  exits 0 env ASAN_OPTIONS=exitcode=9 hostverbs run -- printenv ASAN_OPTIONS
  output_is exitcode=9:verify_asan_link_order=0
}

test_starts_a_program_built_with_asan() {
  skip_if_sanitized
  exits 0 hostverbs run -- "$BUILD_DIR/tests/cli/asan_program"
  output_is started
}

test_program_not_found() {
  # A folder in PATH that this user may not search would make it "Permission denied".
  PATH=$BUILD_DIR/bin:/usr/bin:/bin
  refuses 127 '"no-such-program": not found in PATH' hostverbs run -- no-such-program
  refuses 127 '"./absent": No such file' hostverbs run -- ./absent
}

test_program_not_executable() {
  touch plain
  refuses 126 '"./plain": Permission denied' hostverbs run -- ./plain
}

test_missing_library() {
  copy_tree tree
  rm tree/lib/hostverbs/libibverbs.so.1
  refuses 125 'lib/hostverbs/libibverbs.so.1": No such file' tree/bin/hostverbs run -- true
}

test_path_that_the_loader_would_misread() {
  for folder in "a b" a:b "a\$LIB"; do
    copy_tree "$folder"
    refuses 125 "LD_PRELOAD cannot hold" "./$folder/bin/hostverbs" run -- true
  done
}

"test_$1"
