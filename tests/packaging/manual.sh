# shellcheck shell=bash
# The man page and the completion have every command, option and variable that --help has.
# shellcheck source=tests/clients/harness.sh
source "$(dirname "$0")/../clients/harness.sh"
# shellcheck source=packaging/completion.sh
source "$BUILD_DIR/packaging/completion"

PATH=$scratch/bin:$PATH
sed 's/\\f[BIR]//g; s/\\-/-/g' "$BUILD_DIR/packaging/hostverbs.1" >manual.log

# offers "WORDS" WORD...: a tab at the end of the last word gives at least "WORDS", in a row.
offers() {
  COMP_WORDS=(hostverbs "${@:2}")
  COMP_CWORD=$(($# - 1))
  _hostverbs hostverbs || true
  [[ " ${COMPREPLY[*]} " == *" $1 "* ]] || fail "'${*:2}' gives '${COMPREPLY[*]}', and not '$1'"
}

commands=$(hostverbs --help | sed -n '/^Commands:/,/^$/p' | awk '/^  / {print $1}')
[[ $commands == *run*doctor* ]] || fail "--help lists no commands"
for command in $commands; do
  grep -q "^hostverbs $command " manual.log || fail "the man page lacks $command"
  offers "$command" "${command:0:1}"
  for name in $(hostverbs "$command" --help | grep -Eo -- '^  (-h,)?--[a-z-]+|HOSTVERBS_\w+'); do
    name=${name#-h,}
    grep -qw -- "$name" manual.log || fail "the man page lacks $name"
    [[ $name != -* ]] || offers "$name" "$command" --
  done
done

offers "map copy share" run --wire --memory ""
offers copy run --memory = c
offers "map copy share" run --memory =
offers "sq-unsignaled-full sq-full" env --allow sq
offers --wire run --memory copy --fault write = RETRY_EXC_ERR @ 2s --address :: 1 --w
offers hostverbs run --check hostverb
offers hostverbs run --chaos -- hostverb
offers "" run ls --w
offers hostverbs cluster --hosts 4 hostverb
offers hostverbs exec node2 hostverb
printf 'node%d\n' 1 2 >hostfile
HOSTVERBS_HOSTFILE=hostfile offers "node1 node2" exec n
touch mine.toml
offers mine.toml run --like m
