# shellcheck shell=bash
# The checks of tests/cli, with runs that stay in the background. When root runs the suite, the runs
# and the commands are nobody's.
sources=$(realpath "$(dirname "${BASH_SOURCE[0]}")/../..")
# shellcheck source=tests/cli/harness.sh
source "$sources/tests/cli/harness.sh"
# shellcheck source=scripts/lib/pair.sh
source "$sources/scripts/lib/pair.sh"
trap 'stop_pair; rm -rf "$scratch"' EXIT
touch stdout stderr

# The build folder may be closed to other users.
copy_tree .
chmod -R a+rwX .
export PATH=$scratch/bin:/usr/bin:/usr/sbin:/bin:/sbin ASAN_OPTIONS=use_sigaltstack=0

as_user=()
((EUID != 0)) || as_user=(setpriv --reuid=nobody "--regid=$(id -g nobody)" --clear-groups)
# shellcheck disable=SC2034 # Read by the scripts that source this file.
hv=("${as_user[@]}" hostverbs)

# Addresses that no other test has. link_test.cpp uses those below 127.77.128.0.
ip=()
for n in {0..7}; do ip+=("127.77.$((128 + $$ / 32 % 127)).$(($$ % 32 * 8 + n))"); done

# eventually COMMAND...: repeats the command until it succeeds, and fails after a minute.
eventually() {
  local end=$((SECONDS + 60))
  until "$@" &>/dev/null; do
    ((SECONDS < end)) || { tail -v -n 20 ./*.log; fail "never came true: $*"; }
    sleep 0.01
  done
}
