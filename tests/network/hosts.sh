# shellcheck shell=bash
# Makes two hosts: new network namespaces with a veth pair between them. The script that sources this
# runs on `near`, 10.0.0.1, and the prefix `far` runs a command on 10.0.0.2. A user namespace makes
# that possible without root.
if [[ ! ${IN_NAMESPACE-} ]]; then
  unshare -Urnu true || { echo "skipped: cannot make namespaces" && exit 77; }
  IN_NAMESPACE=1 PATH=$PATH:/usr/sbin exec unshare -Urnu bash "$0" "$@"
fi
# shellcheck source=tests/clients/harness.sh
source "$(dirname "${BASH_SOURCE[0]}")/../clients/harness.sh"

unshare -nu sleep 600 &
holder=$!
trap 'stop_pair; kill $holder; rm -rf "$scratch"' EXIT
while [[ $(readlink "/proc/$holder/ns/net") == "$(readlink /proc/$$/ns/net)" ]]; do sleep 0.01; done
far=(nsenter -n -u -t "$holder")

# The far end takes batches whole. The near end has them cut up, as a real link would.
ip link add name eth0 gso_max_segs 1 type veth peer name eth0 netns "$holder"
# configure HOST_NUMBER [PREFIX]...
configure() {
  "${@:2}" ip -batch - <<END
link set lo up
link set eth0 up
address add 10.0.0.$1/24 dev eth0
address add fd00::$1/64 dev eth0 nodad
END
}
configure 1
configure 2 "${far[@]}"
hostname near
"${far[@]}" hostname far

# Prefixes that run a command on the device of either host.
# shellcheck disable=SC2034 # Read by the scripts that source this file.
on_near=("$scratch/bin/hostverbs" run --address 10.0.0.1 --) \
  on_far=("${far[@]}" "$scratch/bin/hostverbs" run --address 10.0.0.2 --)
