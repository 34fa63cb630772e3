# shellcheck shell=bash
# Sets up for running a distribution's programs on the device, as an unprivileged user.
set -euo pipefail
# shellcheck source=scripts/lib/pair.sh
source "$(dirname "${BASH_SOURCE[0]}")/../../scripts/lib/pair.sh"

export LC_ALL=C
# These programs leak, and a sanitized build would blame the library that they share a process with.
export LSAN_OPTIONS=detect_leaks=0
# They also cancel threads, which ASan's own sigaltstack call does not survive.
export ASAN_OPTIONS=use_sigaltstack=0

# The build folder may be closed to other users, so each test has its own copy of the product.
scratch=$(mktemp -d /tmp/hostverbs-test.XXXXXX)
trap 'stop_pair; rm -rf "$scratch"' EXIT
mkdir "$scratch"/{bin,lib}
cp "$BUILD_DIR/bin/hostverbs" "$scratch/bin"
cp -r "$BUILD_DIR/lib/hostverbs" "$scratch/lib"
chmod -R a+rX "$scratch"
cd "$scratch"

# $ADDRESS is the device's.
if [[ ${ADDRESS:=127.0.0.1} == ::1 ]] && ! grep -Eqs '^0{31}1 ' /proc/net/if_inet6; then
  echo "skipped: this host has no ::1"
  exit 77
fi

# Prefixes for a command.
unprivileged=()
if ((EUID == 0)) && [[ ! ${IN_NAMESPACE-} && ! ${KEEP_USER-} ]]; then
  unprivileged=(setpriv --reuid=nobody "--regid=$(id -g nobody)" --clear-groups)
fi
# shellcheck disable=SC2034 # Read by the scripts that source this file.
on_device=("${unprivileged[@]}" "$scratch/bin/hostverbs" run --address "$ADDRESS" --)

fail() {
  echo "FAILED: $*"
  tail -v -n 40 "$scratch"/*.log
  exit 1
}
