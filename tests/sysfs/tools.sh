# shellcheck shell=bash
# The distribution's tools find two named devices in the sysfs tree, as an unprivileged user.
# shellcheck source=tests/cli/harness.sh
source "$(dirname "$0")/../cli/harness.sh"

# The build folder may be closed to other users.
copy_tree .
chmod -R a+rwX .
export PATH=$scratch/bin:/usr/bin:/usr/sbin:/bin:/sbin

run=(hostverbs run --device mlx5_0=127.0.1.1 --device mlx5_1=127.0.2.1 --)
((EUID != 0)) || run=(setpriv --reuid=nobody "--regid=$(id -g nobody)" --clear-groups "${run[@]}")
class=/sys/class/infiniband

test_ibv_devinfo() {
  exits 0 "${run[@]}" ibv_devinfo
  output_has '^hca_id:\smlx5_0$'
  output_has '^hca_id:\smlx5_1$'
}

test_ibstat() {
  exits 0 "${run[@]}" ibstat
  output_has "^CA 'mlx5_0'$"
  output_has "^CA 'mlx5_1'$"
  for line in 'State: Active' 'Physical state: LinkUp' 'Rate: 100' 'Link layer: Ethernet'; do
    [[ $(grep -c "$line\$" stdout) == 2 ]] || fail "not twice: $line"
  done
  [[ $(grep 'Node GUID' stdout | sort -u | wc -l) == 2 ]] || fail "the GUIDs do not differ"
}

test_ibstatus() {
  exits 0 "${run[@]}" ibstatus
  output_has "^Infiniband device 'mlx5_0' port 1 status:$"
  output_has "^Infiniband device 'mlx5_1' port 1 status:$"
  output_has 'default gid:\s+0000:0000:0000:0000:0000:ffff:7f00:0201$'
  output_has 'state:\s+4: ACTIVE$'
}

test_lstopo() {
  exits 0 "${run[@]}" lstopo-no-graphics --of console
  output_has 'OpenFabrics "mlx5_0"'
  output_has 'OpenFabrics "mlx5_1"'
  # MPICH finds an adapter by its PCI address.
  output_has 'PCI 6876:02:00.0 \(Ethernet\)'
}

test_coreutils() {
  exits 0 "${run[@]}" ls $class
  output_is $'mlx5_0\nmlx5_1'
  exits 0 "${run[@]}" ls -l $class /dev/infiniband
  output_has '^l.* mlx5_1 -> \.\./\.\./devices/pci'
  output_has '^crw-rw-rw- .* 231, 193 .* uverbs1$'
  [[ ! -s stderr ]] || fail "ls complains"

  exits 0 "${run[@]}" realpath $class/mlx5_1/../..
  output_is /sys/devices/pci6876:02/6876:02:00.0
  exits 0 "${run[@]}" cat "$(output)/numa_node"
  output_has '^[0-9]+$'

  exits 0 "${run[@]}" find /sys/devices/pci6876:01 -name state -execdir cat {} +
  output_is "4: ACTIVE"
  exits 0 "${run[@]}" cp $class/mlx5_0/node_desc copied
  cmp copied <<<"hostverbs mlx5_0" || fail "cp copied something else"
}

test_a_shells_children_inherit_its_folder() {
  for shell in bash sh; do
    exits 0 "${run[@]}" $shell -c "cd $class/mlx5_1/ports/* && cat gid_attrs/ndevs/0 && ls .."
    output_is $'lo\n1'
  done
}

test_python() {
  exits 0 "${run[@]}" python3 -c "
import os, pathlib
for device in sorted(pathlib.Path('$class').iterdir()):
    files = sum(len(names) for _, _, names in os.walk(device / 'ports/1/gid_attrs'))
    print(device.name, (device / 'device').resolve().name, files)"
  output_is $'mlx5_0 6876:01:00.0 64\nmlx5_1 6876:02:00.0 64'
}

test_the_state_follows_the_link_command() {
  exits 0 "${run[@]}" sh -c "hostverbs link 127.0.2.1 down; cat $class/*/ports/1/state
    hostverbs link 127.0.2.1 up; cd $class/mlx5_1/ports/1; cat state counters/link_downed"
  output_is $'4: ACTIVE\n1: DOWN\n4: ACTIVE\n1'
}

test_counters_tell_the_devices_apart_and_outlast_processes() {
  exits 0 "${run[@]}" bash -euc "
    ib_write_bw -d mlx5_1 -x 0 -s 4096 -n 100 -F -p 18611 >server.log &
    until grep -q ':48B3 00000000:0000 0A' /proc/net/tcp || ((SECONDS > 60)); do sleep 0.01; done
    ib_write_bw -d mlx5_0 -x 0 -s 4096 -n 100 -F -p 18611 127.0.0.1 >client.log
    wait \$!
    cat $class/mlx5_{0,1}/ports/1/counters/port_{xmit,rcv}_data"
  output_is $'102400\n0\n0\n102400'
}

test_a_bad_setting_leaves_no_device() {
  exits 1 "${run[@]}" env HOSTVERBS_DEVICE=wrong cat $class/mlx5_0/node_type
  grep -q 'No such file' stderr || fail "another error"
}

"test_$1"
