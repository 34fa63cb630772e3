# shellcheck shell=bash
# For a script that has sourced the clients' harness.

# works PREFIX: that installation is whole, and runs the ping-pong and rping, the latter checked.
# shellcheck disable=SC2034 # run_pair reads the arrays.
works() {
  local file port run=("${unprivileged[@]?}" "$1/bin/hostverbs" run --address 127.0.0.1)
  for file in man/man1/hostverbs.1 bash-completion/completions/hostverbs doc/hostverbs/README.md; do
    [[ -s $1/share/$file ]] || fail "$1 lacks share/$file"
  done
  "${run[@]}" -- cat /proc/self/maps >maps.log
  grep -qF "$1/lib/hostverbs/libibverbs.so.1" maps.log || fail "the library is not from $1"

  port=$(free_port)
  server=("${run[@]}" -- ibv_rc_pingpong -g 0 -p "$port" -n 50 -e -c)
  client=("${server[@]}" 127.0.0.1)
  run_pair "$port"
  grep -q "^50 iters in" client.log || fail "the ping-pong has no result"

  server=("${run[@]}" --check -- rping -a 127.0.0.1 -p "$port" -C 5 -V -s)
  client=("${run[@]}" --check -- rping -a 127.0.0.1 -p "$port" -C 5 -V -c -v)
  pair_ready=cm_listens run_pair "$port"
  grep -q "rdma-ping-4:" client.log || fail "rping has no result"
}

# packages_work FOLDER: unpacks what cpack has put there.
packages_work() {
  dpkg-deb --extract "$1"/hostverbs_*.deb deb
  tar --extract --file "$1"/hostverbs-*.tar.gz --one-top-level=tarball --strip-components 1
  chmod a+rx deb tarball
  works "$PWD/deb/usr"
  works "$PWD/tarball"
}
