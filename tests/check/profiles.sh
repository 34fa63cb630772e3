# shellcheck shell=bash
# --like
# shellcheck source=tests/check/harness.sh
source "$(dirname "$0")/harness.sh"

# shows PROFILE FIELD=VALUE...: as ibv_devinfo prints them.
shows() {
  local pair
  exits 0 "${run[@]}" --like "$1" -- ibv_devinfo -v
  for pair in "${@:2}"; do output_has "^\s+${pair%=*}:\s+${pair#*=}\b"; done
}

inlines() {
  exits 0 "${run[@]}" --like "$1" -- scenarios inline-sizes
  output_is "$2 "
}

test_connectx() {
  shows ConnectX max_qp_wr=32768 max_sge=30 max_cqe=4194303 max_qp_rd_atom=16 link_layer=Ethernet
  inlines connectx "988 988 512"
  exits 1 "${checked[@]}" --like connectx -- "$mistakes/missing-grh"
  reported '.rule == "missing-grh" and (.message | test("gives EINVAL"))'
}

test_e810() {
  shows e810 max_qp_wr=8127 max_sge=6 max_cqe=1048574 max_qp_rd_atom=8 atomic_cap=ATOMIC_NONE
  inlines e810 "101 -1 101"
}

test_infiniband() {
  shows infiniband link_layer=InfiniBand 'port_lid=[1-9][0-9]*' max_sge=30
  exits 0 "${checked[@]}" --like infiniband -- "$mistakes/missing-grh"
  nothing_reported
  exits 0 "${run[@]}" --like infiniband -- cat /sys/class/infiniband/hostverbs0/ports/1/gid_attrs/types/0
  output_is "IB/RoCE v1"
  refuses 2 "does not go with --wire" hostverbs run --like infiniband --wire -- true
}

test_a_file() {
  printf 'like = "e810"\nmax_sge = 3\nqp_types = ["RC", "uc"]\natomics = true\n' >mine.toml
  shows mine.toml max_sge=3 max_qp_wr=8127 'atomic_cap=ATOMIC_(HCA|GLOB)'
  inlines mine.toml "101 101 -1"
}

test_a_file_from_windows() {
  printf '\xef\xbb\xbf# Mine\r\nmax_sge = 3\r\n\r\nLink_Layer = "InfiniBand"' >"My Card.TOML"
  shows "My Card.TOML" max_sge=3 link_layer=InfiniBand
}

test_bad_profiles() {
  bad() {
    # shellcheck disable=SC2059 # The text has escapes.
    printf "$1" >bad.toml
    refuses 2 "$2" hostverbs run --like bad.toml -- touch started
  }
  bad '\nmax_sges = 3' 'line 2'
  error_has 'max_qp_wr, max_sge, '
  bad 'max_sge = 33' '"33" is not a number from 1 to 32'
  bad 'max_sge 3' 'line 1'
  bad 'qp_types = []' 'needs at least one of RC'
  bad '\xff\xfem\0a\0x\0' 'saved as UTF-8'
  refuses 2 "connectx, e810" hostverbs run --like mlx9 -- touch started
  refuses 2 "No such file" hostverbs run --like none.toml -- touch started
  refuses 2 "a file must stand alone" hostverbs run --like bad.toml,max_sge=3 -- touch started
  refuses 2 "64 KiB" hostverbs run --like /dev/zero -- touch started
  [[ ! -e started ]] || fail "the program started"
}

"test_$1"
