# shellcheck shell=bash
# Fetches the big stacks into a cache outside the repository, where later runs find them.
# shellcheck source=scripts/lib/project.sh
source "$(dirname "${BASH_SOURCE[0]}")/../../scripts/lib/project.sh"

stacks_cache=${XDG_CACHE_HOME:-$HOME/.cache}/hostverbs/stacks

# debian_tree NAME PACKAGE...: prints a folder that holds these Debian packages, and those of their
# dependencies that the system lacks. They are only unpacked, since installing Ceph would add a user
# and start services.
debian_tree() (
  set -euo pipefail
  tree=$stacks_cache/$1
  if [[ ! -e $tree/complete ]]; then
    say "Unpacking in $tree: ${*:2}"
    rm -rf "$tree"
    mkdir -p "$tree/archives"
    cd "$tree/archives"
    plan=$(apt-get install --simulate --no-install-recommends "${@:2}") ||
      die "could not find ${*:2}; run: apt-get update"
    # For a package that is installed, the plan has "[OLD_VERSION]" before the parenthesis.
    mapfile -t absent < <(sed -n 's/^Inst \([^ ]*\) (.*/\1/p' <<<"$plan")
    apt-get -qq -o Acquire::Retries=3 download "${@:2}" "${absent[@]}" >&2 ||
      die "could not download ${*:2}; run: apt-get update"
    for archive in *.deb; do dpkg-deb --extract "$archive" "$tree"; done
    rm -r "$tree/archives"
    touch "$tree/complete"
  fi
  echo "$tree"
)

# conda_prefix NAME PACKAGE...: prints an environment that holds these conda-forge packages.
conda_prefix() (
  set -euo pipefail
  prefix=$stacks_cache/$1
  if [[ ! -e $prefix/complete ]]; then
    type micromamba &>/dev/null || skip "micromamba is needed to install: ${*:2}"
    say "Installing in $prefix: ${*:2}"
    rm -rf "$prefix"
    micromamba create -q -y -p "$prefix" -c conda-forge "${@:2}" >&2
    touch "$prefix/complete"
  fi
  echo "$prefix"
)

# compile SOURCE PROGRAM INCLUDE_FOLDER LIBRARY_FOLDER LIBRARY: builds a C++ program against one of
# these stacks. Unlike a RUNPATH, an RPATH also finds the libraries that LIBRARY needs.
compile() {
  "${CXX:-g++}" -std=c++20 -O2 -g1 -DMPICH_SKIP_MPICXX "$1" -o "$2" -isystem "$3" \
    "-L$4" "-l$5" "-Wl,--disable-new-dtags,-rpath,$4"
}
