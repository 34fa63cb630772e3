# shellcheck shell=bash
# programs.sh NAME [ARGUMENT]...: the examples, the stock program, and the package's users.
set -euo pipefail
source_dir=$(realpath "$(dirname "$0")/../..")
# shellcheck source=scripts/lib/pair.sh
source "$source_dir/scripts/lib/pair.sh"

# In the build folder, since /tmp may be in memory, where the log could not be durable.
scratch=$(mktemp -d "$PWD/rpma-test.XXXXXX")
trap 'stop_pair; rm -rf "$scratch"' EXIT
cd "$scratch"

on_device=("$BUILD_DIR/bin/hostverbs" run --address 127.0.0.1 --)
port=$(free_port)
announced() { grep -qs "Listening on port $1" server.log; }
pair_ready=announced

fail() {
  echo "FAILED: $*"
  tail -v -n 40 ./*.log
  exit 1
}

says() { grep -qxF -- "$2" "$1.log" || fail "the $1 did not say: $2"; }

# both PROGRAM: runs its server and its client.
both() {
  server=("${on_device[@]}" "$1" server 127.0.0.1 "$port")
  client=("${on_device[@]}" "$1" client 127.0.0.1 "$port")
  run_pair "$port"
}

test_hello() {
  both "${1:-$BUILD_DIR/examples/hello}"
  says server "Hello from the client"
  says client "Hello from the server"
}

test_messages() {
  both "$BUILD_DIR/examples/messages"
  says client "12 squared is 144"
}

test_durable_log() {
  [[ $(stat -f -c %T .) != tmpfs ]] || exit 77
  local log=$BUILD_DIR/examples/durable_log record
  for record in first second; do
    : >server.log
    start_side server "${on_device[@]}" "$log" server 127.0.0.1 0 file
    until announced ""; do
      kill -0 "${pair_pids[0]}" || fail "the server never listened"
      sleep 0.005
    done
    port=$(sed -n 's/^Listening on port //p' server.log)
    start_side client "${on_device[@]}" "$log" client 127.0.0.1 "$port" $record "$record again"
    finish_side client
    stop_pair
  done
  says server "Recovered 2 records"
  [[ $("$log" show file | tr '\n' ,) == "first,first again,second,second again," ]] ||
    fail "the log has other records"
}

# test_stock SERVER CLIENT: each is "our" or "stock".
test_stock() {
  local -A path=([our]=$BUILD_DIR/lib [stock]=$(dirname "$STOCK_LIBRARY"))
  local -A name=([our]=our [stock]="the stock")
  local program=$BUILD_DIR/tests/rpma/stock_program
  server=("${on_device[@]}" env "LD_LIBRARY_PATH=${path[$1]}" "$program" server 127.0.0.1 "$port")
  client=("${on_device[@]}" env "LD_LIBRARY_PATH=${path[$2]}" "$program" client 127.0.0.1 "$port")
  run_pair "$port"
  says server "Passed on ${name[$1]} library"
  says client "Passed on ${name[$2]} library"
}

exports() { nm -D --defined-only --format=just-symbols "$1" | LC_ALL=C sort; }

test_symbols() {
  diff <(exports "$BUILD_DIR/lib/librpma.so.0") <({
    exports "$STOCK_LIBRARY"
    printf 'rpma_%s@@LIBRPMA_1.0\n' conn_completion_get conn_completion_wait \
      conn_get_completion_fd cq_get_completion write_atomic
  } | LC_ALL=C sort)
}

# Every constant of the stock header has its value in ours.
test_constants() {
  local names name
  names=$(cc -E -dD -include librpma.h - </dev/null | grep -Eow 'RPMA_[A-Z0-9_]+' | sort -u)
  {
    echo "int main(void) {"
    for name in $names; do printf 'printf("%s %%ld\\n", (long)%s);\n' "$name" "$name"; done
    echo "}"
  } >constants.c
  cc -include librpma.h constants.c -o stock
  cc -include "$source_dir/include/librpma.h" constants.c -o ours
  ./ours >ours.log
  says ours "RPMA_E_AGAIN -100007"
  ./stock | diff - ours.log
}

# use_package CMAKE_OPTION...: builds the consumer project, and runs its two programs.
use_package() {
  "$CMAKE" -S "$source_dir/tests/rpma/consumer" -B consumer "$@" >cmake.log || fail "configuring"
  "$CMAKE" --build consumer >build.log || fail "building"
  test_hello consumer/hello
  consumer/from_c
}

install_and_move() {
  "$CMAKE" --install "$BUILD_DIR" --prefix "$scratch/first" >install.log
  mv first tree
}

test_find_package() {
  install_and_move
  use_package "-DCMAKE_PREFIX_PATH=$scratch/tree"
}

test_fetch_content() {
  mkdir origin
  cp -r "$source_dir"/{CMakeLists.txt,cmake,include,src} origin
  git -C origin init -q -b main
  git -C origin add .
  git -C origin -c user.name=test -c user.email=test@localhost -c commit.gpgsign=false commit -qm Test
  # A unity build reads the standard headers once a target, in a third of the time.
  use_package "-DFETCH_FROM=file://$scratch/origin" -DCMAKE_UNITY_BUILD=ON
  [[ -z $(find consumer -name 'libibverbs.so*' -o -name 'libhv_*') ]] || fail "it built the device"
}

test_pkg_config() {
  install_and_move
  PKG_CONFIG_PATH=$(dirname "$(find "$scratch/tree" -name librpma.pc)")
  LD_LIBRARY_PATH=$(dirname "$PKG_CONFIG_PATH")
  export PKG_CONFIG_PATH LD_LIBRARY_PATH
  local flags
  read -ra flags < <(pkg-config --cflags --libs 'librpma >= 1.3')
  cc "$source_dir/tests/rpma/consumer/from_c.c" "${flags[@]}" -o from_c
  ./from_c
  read -ra flags < <(pkg-config --cflags --libs hostverbs-rpma)
  c++ -std=c++20 "$source_dir/examples/hello.cpp" "${flags[@]}" -o hello
  test_hello ./hello
}

"test_$1" "${@:2}"
