# shellcheck shell=bash
# Help, and what a wrong command line gets.
# shellcheck source=tests/cli/harness.sh
source "$(dirname "$0")/harness.sh"

test_version() {
  exits 0 hostverbs --version
  output_is "hostverbs $VERSION"
}

test_help_lists_the_commands() {
  exits 0 hostverbs --help
  for command in run env doctor; do output_has "^  $command +[A-Z]"; done
}

test_help_lists_options_with_their_variables() {
  for command in run env doctor; do
    exits 0 hostverbs "$command" --help
    output_has "^Usage: hostverbs $command "
    output_has "--address ADDR"
    output_has "HOSTVERBS_ADDRESS"
    output_has "--memory map\|copy\|share"
    output_has "HOSTVERBS_MEMORY"
  done
}

test_missing_command() {
  refuses 2 "missing command; see 'hostverbs --help'" hostverbs
  refuses 2 "missing command" hostverbs -- true
}

test_unknown_command() { refuses 2 'unknown command "ib_write_lat"' hostverbs ib_write_lat -s 8; }

test_missing_program() {
  refuses 2 "missing the program to run; see 'hostverbs run --help'" hostverbs run
  refuses 2 "missing the program to run" hostverbs run --memory=copy --
}

test_unknown_option() {
  refuses 2 'unknown option "--fast"' hostverbs --fast
  refuses 2 'unknown option "--fast"' hostverbs --fast run -- true
  refuses 2 'unknown option "--fast"' hostverbs run --fast -- true
  refuses 2 'unknown option "-x"' hostverbs run -x true
  refuses 2 'unknown option "--fast"' hostverbs env --fast
}

test_unexpected_argument() {
  refuses 2 'unexpected argument "now"' hostverbs doctor now
  refuses 2 'unexpected argument "true"' hostverbs env -- true
}

test_option_without_a_value() {
  refuses 2 "--address needs a value" hostverbs run --address -- true
  refuses 2 "--memory needs a value" hostverbs env --memory
}

test_an_option_is_not_taken_for_a_value() {
  for option in --report --pcap --like --fault --address; do
    refuses 2 "$option needs a value" hostverbs run "$option" --check -- true
  done
  refuses 2 "--interval needs a value" hostverbs top --interval --count 1
  [[ ! -e ./--check ]] || fail "a file was written"
  exits 0 hostverbs run --pcap=--check -- true
  [[ -e ./--check ]] || fail "'=' does not allow such a name"
}

test_the_program_is_not_taken_for_an_empty_value() {
  echo precious >program
  refuses 2 "--pcap needs a value" hostverbs run --pcap= ./program argument
  [[ $(<program) == precious ]] || fail "the program was overwritten"
  refuses 2 "--check needs a value" hostverbs run --check= true
  for option in --report --deny --address --like; do
    refuses 2 "$option: the value is empty" hostverbs run "$option" "" -- true
  done
  exits 0 hostverbs run echo --pcap=
  output_is --pcap=
}

test_a_second_file_of_suppressions() {
  touch one two
  refuses 2 "--suppress: may be given only once" hostverbs run --suppress one --suppress two -- true
}

test_bad_flag_value() {
  for option in --check --wire --doorbell; do
    for value in maybe x 99999999999999999999; do
      refuses 2 "$option: \"$value\" is neither 1 nor 0" hostverbs run "$option=$value" -- true
    done
  done
  refuses 2 '--json: takes no value, but got "maybe"' hostverbs ps --json=maybe
  refuses 2 "write the seed as --chaos=7" hostverbs run --chaos 7 true
}

test_bad_number() {
  for value in nan inf 0 -1 1e9 1s ''; do
    refuses 2 "--interval: \"$value\" is not a number from 0.01 to 3600" \
      hostverbs top --interval "$value" --count 1
  done
  for value in 0 -1 1.5 99999999999999999999; do
    refuses 2 "--count: \"$value\" is not a whole number from 1" hostverbs top --count "$value"
  done
  for fault in drop@nan% drop@inf% port-down=nans@1s port-down=1s@infs; do
    refuses 2 "--fault: " hostverbs run --fault "$fault" -- true
  done
}

test_deeply_nested_profile() {
  local key
  key=$(printf 'a.%.0s' {1..20000})a
  for text in "$key = 1" "[$key]" "[[$key]]" "b = {$key = 1}"; do
    printf '\n%s\n' "$text" >deep.toml
    refuses 2 '--like: "deep.toml", line 2: more than 256 dots' hostverbs env --like deep.toml
  done
  # Each line is within the limit, and the lines nest.
  { printf 'b = [\n' && printf "{${key:0:499} = [\n%.0s" {1..100}; } >deep.toml
  refuses 2 "nested value depth" hostverbs env --like deep.toml
  printf '# %s\nmax_sge = 2\n' "${key//a/}" >ruled.toml
  exits 0 hostverbs env --like ruled.toml
}

test_help_fits_a_terminal() {
  exits 0 hostverbs --help
  for command in $(output | sed -n '/^Commands:/,/^$/s/^  \([a-z]*\) .*/\1/p') --help; do
    exits 0 hostverbs "$command" --help
    ! grep -E '.{81}' stdout || fail "a line of help is wider than 80 columns"
  done
}

test_bad_option_value() {
  refuses 2 '--memory: "fast" is not map, copy or share' hostverbs run --memory=fast -- true
  refuses 2 '--address: "1.2.3" is not an IPv4 or IPv6 address' hostverbs env --address 1.2.3
  refuses 2 "not an address of this host" hostverbs env --address 0.0.0.0
}

test_bad_variable_unless_an_option_replaces_it() {
  export HOSTVERBS_MEMORY=fast
  refuses 2 'HOSTVERBS_MEMORY: "fast"' hostverbs run -- true
  exits 0 hostverbs run --memory=copy -- true
}

test_an_address_of_another_host_in_the_variable() {
  local message="HOSTVERBS_ADDRESS: 203.0.113.9 is not an address of this host"
  HOSTVERBS_ADDRESS=203.0.113.9 refuses 2 "$message" hostverbs run -- true
  exits 1 hostverbs run -- env HOSTVERBS_ADDRESS=203.0.113.9 ibv_rc_pingpong
  grep -qF "$message" "$scratch/stderr" || fail "the library does not say: $message"
}

test_control_characters_are_escaped() {
  refuses 2 'unknown command "a\nb\x1b"' hostverbs $'a\nb\e'
  refuses 2 '"a\nb"' hostverbs env --memory $'a\nb'
}

test_two_outputs_need_two_files() {
  echo kept >out
  refuses 2 "--report and --trace name the same file" hostverbs run --report out --trace ./out -- true
  [[ $(<out) == kept ]] || fail "the file was emptied"
}

"test_$1"
