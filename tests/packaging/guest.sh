#!/bin/busybox sh
# shellcheck shell=dash
# The first process of the guest that `aarch64` boots.
/bin/busybox --install -s /bin
# shellcheck source=/dev/null
. /settings
mount -t proc none /proc
mount -t sysfs none /sys
mount -t devtmpfs none /dev
mkdir -m 1777 /dev/shm
ip link set lo up
echo "$(uname -mr), $(grep -m1 KernelPageSize /proc/self/smaps | tr -s ' ')"

passed=0 skipped=0 failed=0
attempt() {
  if ! timeout 300 "$@" >/tmp/log 2>&1; then
    failed=$((failed + 1))
    echo "FAILED: $*"
    tail -n 30 /tmp/log
  elif grep -q SKIPPED /tmp/log; then
    skipped=$((skipped + 1))
  else
    passed=$((passed + 1))
  fi
}

# pair OPTION SERVER CLIENT
pair() { attempt hostverbs run "$1" -- sh -c "$2 & sleep 3; $3 && wait \$!"; }
for option in --memory=map --memory=copy --wire --check; do
  pair $option "ibv_rc_pingpong -g 0 -c -e -s 100000 -n 50" \
    "ibv_rc_pingpong -g 0 -c -e -s 100000 -n 50 127.0.0.1"
  pair $option "rping -s -C 9 -V -S 60000" "rping -c -C 9 -V -S 60000 -a 127.0.0.1"
done

# Each test needs a process to itself.
for program in /tests/*; do
  echo "$program"
  for name in $("$program" --gtest_list_tests "--gtest_filter=${filter:?}" |
    awk '/^[^ ]/ { suite = $1 } /^ / { print suite $1 }'); do
    attempt "$program" "--gtest_filter=$name"
  done
done
echo "$passed passed, $skipped skipped, $failed failed"
poweroff -f
