# shellcheck shell=bash
# The installed tree.
# shellcheck source=tests/cli/harness.sh
source "$(dirname "$0")/harness.sh"

test_works_after_a_move() {
  exits 0 "$CMAKE" --install "$BUILD_DIR" --prefix "$scratch/first"
  mv first second
  exits 0 second/bin/hostverbs run --address 127.0.0.1 -- ibv_devices
  output_has hostverbs0
  exits 0 second/bin/hostverbs run -- cat /proc/self/maps
  ! grep -qF "$BUILD_DIR/" stdout || fail "a library comes from the build tree"
}

test_does_not_shadow_the_systems_libraries() {
  exits 0 "$CMAKE" --install "$BUILD_DIR" --prefix "$scratch/tree"
  exits 0 find tree \( -name 'libibverbs*' -o -name 'librdmacm*' \) -printf '%h\n'
  [[ $(output | sort -u) == tree/lib/hostverbs ]] || fail "a library is outside the private folder"
}

"test_$1"
