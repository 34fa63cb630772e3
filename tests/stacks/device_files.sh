# shellcheck shell=bash
# device_files.sh: ordinary tools see the device's files, and nothing else changes for them.
# shellcheck source=tests/network/hosts.sh
source "$(dirname "$0")/../network/hosts.sh"

unset HOSTVERBS_CHECK # Its summary would be part of the output.
sysfs=/sys/class/infiniband/hostverbs0
gids=$sysfs/ports/1/gid_attrs

# prints TEXT COMMAND...
prints() {
  "${on_near[@]}" "${@:2}" &>command.log || true
  [[ $(<command.log) == *"$1" ]] || fail "${*:2} did not print: $1"
}

prints "character special file" stat -L --format %F /dev/infiniband/uverbs0
prints usable bash -c "[[ -c /dev/infiniband/uverbs0 && -d $sysfs/device/net/ ]] && echo usable"
prints "RoCE v2" cat $gids/types/0
prints eth0 cat $gids/ndevs/0
prints lo "$scratch/bin/hostverbs" run --address 127.0.0.1 -- cat $gids/ndevs/0
[[ $("${on_near[@]}" ls $sysfs/device/net/) == eth0 ]] || fail "device/net is not eth0 alone"

# More listings than can be open at once, and then a real folder at the same place in the heap.
prints "$(echo /proc/sys/net/ipv4/conf/*)" bash -c \
  "for _ in {1..20}; do echo $sysfs/device/net/*; done; echo /proc/sys/net/ipv4/conf/*"
(($(grep -c "net/eth0$" command.log) == 20)) || fail "a listing failed"

for path in $gids/types/{1,x,0x,-1,,99999999999999999999} $sysfs/absent /dev/infiniband/uverbs1; do
  prints "No such file or directory" cat "$path"
done
prints "Permission denied" bash -c "echo 1 >$gids/types/0"
prints "No such file or directory" env HOSTVERBS_ADDRESS=wrong cat $gids/types/0
prints 640 bash -c "umask 026; : >made; stat --format %a made"
