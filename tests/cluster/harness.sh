# shellcheck shell=bash
# The checks of tests/cli, for clusters. When root runs the suite, the clusters are nobody's.
sources=$(realpath "$(dirname "${BASH_SOURCE[0]}")/../..")
# shellcheck source=tests/cli/harness.sh
source "$sources/tests/cli/harness.sh"

# The build folder may be closed to other users.
copy_tree .
chmod -R a+rwX .
export PATH=$scratch/bin:/usr/bin:/usr/sbin:/bin:/sbin HOME=$scratch TMPDIR=$scratch

as_user=()
((EUID != 0)) || as_user=(setpriv --reuid=nobody "--regid=$(id -g nobody)" --clear-groups)
cluster=("${as_user[@]}" hostverbs cluster)

# Tried without hostverbs, so that a fault of its own cannot skip the tests.
"${as_user[@]}" unshare -Urnpf --mount-proc sh -c 'mount -r -t sysfs sysfs /sys' ||
  skip "this system refuses user namespaces, or mounts in them"

# take FILE...: copies programs to where the cluster's user finds them.
take() { install -m 755 "$@" "$scratch/bin"; }

error_has() { grep -Eq -- "$1" "$scratch/stderr" || fail "no line of the errors matches: $1"; }

# eventually COMMAND...: repeats the command until it succeeds, for up to a minute.
eventually() {
  local end=$((SECONDS + 60))
  until "$@"; do
    ((SECONDS < end)) || return 1
    sleep 0.01
  done
}

# listens HOST PORT: whether a TCP socket or an RDMA CM id has that port.
listens() {
  hostverbs exec "$1" -- grep -Eqs \
    "^ *[0-9]+: [0-9A-F]+:$(printf %04X "$2") [0-9A-F:]+ 0A |@hostverbs/port/[0-9a-f]+/$2/" \
    /proc/net/{tcp,tcp6,unix}
}
export -f eventually listens

# in_cluster STATUS OPTION...: runs the bash script on standard input in a new cluster.
in_cluster() {
  exits "$1" "${cluster[@]}" "${@:2}" -- bash -euo pipefail -c "$(cat)"
}
