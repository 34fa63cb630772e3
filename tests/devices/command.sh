# shellcheck shell=bash
# --device and a profile's GID table, with rdma-core's own programs.
# shellcheck source=tests/check/harness.sh
source "$(dirname "$0")/../check/harness.sh"

two=(hostverbs run --device mlx5_0=127.0.1.1 --device RoCE.1=127.0.2.1)

ps_shows() { hostverbs ps --json | gojq -e "$1" >/dev/null; }

test_devinfo() {
  exits 0 "${two[@]}" -- ibv_devinfo
  output_has '^hca_id:\s+mlx5_0$'
  output_has '^hca_id:\s+RoCE\.1$'
  [[ $(output | grep node_guid | sort -u | wc -l) == 2 ]] || fail "the GUIDs are equal"
}

test_sixteen() {
  local i options=()
  for i in {1..16}; do options+=(--device "d$i=127.0.$i.1"); done
  exits 0 hostverbs run "${options[@]}" -- ibv_devinfo
  [[ $(output | grep -c PORT_ACTIVE) == 16 ]] || fail "there are not 16 active ports"
  refuses 2 "at most 16 devices" hostverbs run "${options[@]}" --device d17=127.0.17.1 -- true
}

test_the_inner_run_decides() {
  exits 0 "${run[@]}" -- "${two[@]}" -- ibv_devinfo -l
  output_has '^2 HCAs'
  exits 0 "${two[@]}" -- "${run[@]}" -- ibv_devinfo -l
  output_has hostverbs0
}

test_bad_devices() {
  bad() { refuses 2 "$1" hostverbs run "${@:2}" -- touch started; }
  bad "two devices are named a" --device a=127.0.1.1 --device a=127.0.2.1
  bad "a and b both have the address 127.0.1.1" --device a=127.0.1.1 --device b=::ffff:127.0.1.1
  bad "203.0.113.9 is not an address of this host" --device a=203.0.113.9
  bad "127.255.255.255 is not an address of this host" --device a=127.255.255.255
  bad "is not NAME=ADDRESS" --device 127.0.1.1
  bad "is not a device name" --device ../a=127.0.1.1
  bad "is not a device name" --device =127.0.1.1
  bad "is not a device name" --device "$(printf 'a%.0s' {1..64})=127.0.1.1"
  bad "is not an IPv4 or IPv6 address" --device a=localhost
  bad "is not a unicast address" --device a=0.0.0.0
  bad "repeat --device" --address 127.0.1.1 --address 127.0.2.1
  bad "does not go with --device" --address 127.0.1.1 --device a=127.0.2.1
  [[ ! -e started ]] || fail "the program started"
}

test_bad_faults() {
  refuses 2 'names the device "mlx5_9"' "${two[@]}" --fault mlx5_9:port-down -- true
  refuses 2 "takes no device" "${two[@]}" --fault mlx5_0:ibv_reg_mr=ENOMEM -- true
}

test_ps_names_the_device() {
  # The server makes its QP, and then waits for a client.
  start "${two[@]}" -- ibv_rc_pingpong -d RoCE.1 -g 0 -p 18531
  eventually ps_shows "any(.pid == $started and .qps[0].device == \"RoCE.1\")"
  hostverbs ps >table
  grep -Eq '^  0x[0-9a-f]+ +RoCE\.1 +RC ' table || fail "ps does not name the device"
  stop
}

test_findings_name_the_device() {
  exits 66 "${two[@]}" --check -- "$mistakes/peer-mismatch"
  error_has 'wr_id [0-9]+ on QP 0x[0-9a-f]+ of mlx5_0,'
  error_has 'RC QP 0x[0-9a-f]+ of mlx5_0 in RT[RS]'
}

test_a_table_with_holes() {
  printf 'gids = ["empty", "Empty", "link-local-v2", "ip-v2"]\n' >pod.toml
  exits 0 "${run[@]}" --like pod.toml -- ibv_devinfo -v
  output_has 'GID\[ +3\]:\s+::ffff:127\.0\.0\.1, RoCE v2'
  [[ $(output | grep -c 'GID\[') == 2 ]] || fail "there are not 2 GIDs"
}

test_bad_tables() {
  bad() { refuses 2 "$2" hostverbs run --like "$1" -- touch started; }
  bad gids=ipv4 "the choices are empty, link-local-v1"
  bad gids=empty+link-local-v2 "needs ip-v2 or ip-v1"
  bad gids=ip-v2+ip-v2 "listed twice"
  bad "gids=$(printf 'empty+%.0s' {1..32})ip-v2" "only 32 entries"
  bad max_msg_sz=100 "from 4096 to 2147483648"
  bad iwarp,link_layer=infiniband "iWARP does not run"
  [[ ! -e started ]] || fail "the program started"
}

"test_$1"
