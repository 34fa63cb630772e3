# shellcheck shell=bash
# Packages and builds, for the scripts that start from a fresh clone.

source_dir=$(realpath "$(dirname "${BASH_SOURCE[0]}")/../..")

# LD_PRELOAD cannot hold a space or a colon, so a clone with one in its path builds elsewhere.
if [[ $source_dir == *[\ :]* ]]; then
  : "${BUILD_DIR:=${XDG_CACHE_HOME:-$HOME/.cache}/hostverbs/$(cksum <<<"$source_dir" | tr -d ' ')}"
fi
BUILD_DIR=$(realpath -m "${BUILD_DIR:-$source_dir/build}")

# Debian's names. Each list includes the one before it.
build_packages=(g++ cmake ninja-build libibverbs-dev librdmacm-dev libfmt-dev libcli11-dev
  libisal-dev libdw-dev libtomlplusplus-dev nlohmann-json3-dev libnl-route-3-dev)
demo_packages=("${build_packages[@]}" perftest ibverbs-utils)
# shellcheck disable=SC2034 # Read by the scripts that source this file.
test_packages=("${demo_packages[@]}" libgtest-dev libgmock-dev librapidcheck-dev spin
  rdmacm-utils qperf fio ucx-utils strace iproute2 nftables tshark
  git gojq librpma-dev pkgconf libfabric-bin openmpi-bin libopenmpi-dev python3-pyverbs
  infiniband-diags hwloc-nox valgrind gdb libjemalloc2 libtcmalloc-minimal4 dpkg-dev file)

say() { echo "==> $*" >&2; }

die() {
  echo "${0##*/}: $*" >&2
  exit 1
}

# skip REASON: ends a step of `scripts/test --all` that cannot run on this machine.
skip() {
  echo "skipped: $*" >&2
  exit 77
}

# need_packages NAME...: installs the missing ones on Debian and Ubuntu, and lists them elsewhere.
need_packages() {
  if ! type apt-get dpkg-query &>/dev/null; then
    say "Assuming that this system has its equivalents of these Debian packages: $*"
    return
  fi

  local name missing=() as_root=()
  for name; do
    # shellcheck disable=SC2016 # The field is dpkg's.
    [[ $(dpkg-query -W -f ' ${db:Status-Status}' "$name" 2>/dev/null) == *" installed"* ]] ||
      missing+=("$name")
  done
  ((${#missing[@]} > 0)) || return 0

  if ((EUID != 0)); then
    type sudo &>/dev/null || die "as root, run: apt-get install ${missing[*]}"
    as_root=(sudo)
  fi
  say "Installing missing packages${as_root[0]:+ with sudo}: ${missing[*]}"
  local apt=("${as_root[@]}" env DEBIAN_FRONTEND=noninteractive
    apt-get -qq -o Acquire::Retries=3 -o DPkg::Lock::Timeout=120)
  # One stale source fails the update, though the packages may well come from the others.
  "${apt[@]}" update >&2 || say "The package lists may be out of date"
  "${apt[@]}" install -y --no-install-recommends "${missing[@]}" >&2 ||
    die "could not install: ${missing[*]}"
}

# configure CMAKE_OPTION...: prepares $BUILD_DIR.
configure() (
  say "Building in $BUILD_DIR"
  # As variables, these are defaults for a new build folder, and leave an existing one as it is.
  if type ninja &>/dev/null; then export CMAKE_GENERATOR=${CMAKE_GENERATOR:-Ninja}; fi
  if type ccache &>/dev/null; then export CMAKE_CXX_COMPILER_LAUNCHER=ccache; fi
  cmake -S "$source_dir" -B "$BUILD_DIR" --log-level=WARNING "$@" >&2
)

# build [TARGET]...
build() {
  cmake --build "$BUILD_DIR" --parallel "${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}" \
    --target "${@:-all}" >&2
}
