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

test_control_characters_are_escaped() {
  refuses 2 'unknown command "a\nb\x1b"' hostverbs $'a\nb\e'
  refuses 2 '"a\nb"' hostverbs env --memory $'a\nb'
}

"test_$1"
