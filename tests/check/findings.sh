# shellcheck shell=bash
# How findings reach the user: the terminal, the report and the exit status.
# shellcheck source=tests/check/harness.sh
source "$(dirname "$0")/harness.sh"

test_names_the_lines_of_both_processes() {
  exits 66 "${checked[@]}" -- "$mistakes/remote-access"
  local line
  line=$(grep -n 'post(' "$source_dir/examples/mistakes/remote-access.c" | cut -d: -f1)
  error_has "from client remote-access.c:$line$"
  error_has '^  region .* \+ 4000 bytes, .*\(server\)$'
  error_has "registered at register_buffer pair.c:[0-9]+$"
  reported ".pid > 0 and .process == \"client\" and .stack[1].line == $line"
}

test_a_refused_write_with_immediate_is_not_blamed_on_its_receive() {
  local link
  for link in --check --wire; do
    exits 66 "${checked[@]}" "$link" -- scenarios refused-immediate
    reported '.process == "server" and (.message | test("^a peer.s RDMA WRITE with immediate"))'
    reported '.process == "client" and (.message | test("rkey 0x1234 is not the key of any region"))'
    gojq -es 'length == 2 and all(.rule == "remote-access")' report >/dev/null ||
      fail "there is another finding"
  done
}

test_a_stripped_program_gets_offsets() {
  strip -o stripped "$mistakes/bad-call"
  exits 66 "${checked[@]}" -- ./stripped
  error_has 'made at stripped\+0x[0-9a-f]+$'
  reported '.stack[0] | .line == null and (.module | endswith("/stripped"))'
}

test_levels_and_statuses() {
  exits 0 "${run[@]}" -- "$mistakes/bad-call"
  [[ ! -s stderr ]] || fail "a plain run has output"
  exits 0 "${run[@]}" --allow " Bad_Call, fork" -- "$mistakes/bad-call"
  error_has '^hostverbs: note\[bad-call\]'
  exits 66 "${run[@]}" --deny sq-full --deny fork -- "$mistakes/sq-full"
  error_has '^  error\[sq-full\]: 84 times at 1 place$'
  exits 3 "${run[@]}" --check -- sh -c "$mistakes/bad-call; exit 3"
  exits 127 "${run[@]}" --check -- no-such-program
  exits 125 "${run[@]}" --report /dev/full -- "$mistakes/sq-full"
}

test_processes_share_one_summary() {
  exits 66 "${checked[@]}" -- sh -c "$mistakes/bad-call; $mistakes/bad-call; $mistakes/sq-full"
  error_has '^hostverbs: 1 error, 1 note$'
  error_has '^  error\[bad-call\]: 2 times at 1 place$'
  [[ $(wc -l <report) == 2 ]] || fail "a repeat is in the report"
}

test_a_million_repeats() {
  skip_if_sanitized
  exits 66 /usr/bin/env bash -c 'ulimit -d 400000 && exec "$@"' - "${checked[@]}" -- \
    scenarios many-repeats
  error_has '1000000 times at 1 place'
  (($(cat stderr report | wc -c) < 8000)) || fail "the output is long"
}

test_findings_survive_a_crash() {
  exits 134 "${checked[@]}" -- scenarios crash
  error_has 'made at post pair.c'
  error_has '^hostverbs: 1 error, 0 notes$'
}

test_names_stay_text() {
  mkdir $'a"\e[2J'
  cp "$(command -v scenarios)" $'a"\e[2J/b\e\n'
  start "${checked[@]}" -- $'a"\e[2J/b\e\n' odd-name
  eventually test -s report
  hostverbs ps >stdout
  hostverbs ps --json | gojq -e 'any(.name | startswith("a\"\\\n\u001b[2J"))' >/dev/null
  stop
  reported '(.process | startswith("a\"\\\n\u001b[2J")) and (.stack[0].module | endswith("\n"))'
  ! grep -q $'[\e\xff]' stderr stdout || fail "a raw byte reached the terminal"
}

test_works_through_env() {
  eval "$(hostverbs env --address 127.0.0.1 --report report)"
  exits 66 "$mistakes/bad-call"
  error_has '^hostverbs: 1 error, 0 notes$'
  reported '.rule == "bad-call"'
}

test_bad_options() {
  local -a try=(-- touch started)
  refuses 2 '"sq-ful" is not a rule' hostverbs run --allow fork,sq-ful "${try[@]}"
  error_has 'sq-unsignaled-full, sq-full, '
  refuses 2 "--deny: fork is both allowed and denied" hostverbs run --allow fork --deny fork "${try[@]}"
  refuses 2 '"x" is not a seed' hostverbs run --chaos=x "${try[@]}"
  refuses 2 'no/report": No such file' hostverbs run --report no/report "${try[@]}"
  refuses 2 "--deny: fork is both" env HOSTVERBS_ALLOW=fork hostverbs run --deny fork "${try[@]}"
  refuses 2 '"nope" is not a rule' env HOSTVERBS_DENY=nope hostverbs run "${try[@]}"
  [[ ! -e started ]] || fail "the program started"
}

"test_$1"
