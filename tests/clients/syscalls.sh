# shellcheck shell=bash
# syscalls.sh none|each PROGRAM [OPTION]...: counts the system calls of a perftest pair, in all of
# its threads. "each" expects one per operation, which shows that the count would notice them.
# shellcheck source=tests/clients/harness.sh
source "$(dirname "$0")/harness.sh"

if (($(nproc) < 2)); then
  echo "skipped: on one CPU, every exchange takes two time slices"
  exit 77
fi

# Start-up takes some hundreds of calls, so many operations are needed to tell the two apart.
operations=100000
[[ $1 == none ]] || operations=5000
allowance=$((operations / 50))
# The checker's start-up takes about 1,500 more.
[[ $* != *HOSTVERBS_CHECK=1* ]] || allowance=$((2 * allowance))

# perftest calibrates its clock with gettimeofday, which is a system call on some machines.
port=$(free_port)
server=(strace -f -c -U calls -e 'trace=!gettimeofday' "${on_device[@]}" "${@:2}" -F -p "$port"
  -n "$operations")
client=("${server[@]}" 127.0.0.1)
run_pair "$port"

calls() { awk '$2 == "total" { print $1 }' "$1.log"; }

for side in server client; do
  count=$(calls $side)
  echo "$side: $count system calls for $operations operations"
  ((count > 0)) || fail "strace gave no count for the $side"
  [[ $1 == each ]] || ((count < allowance)) || fail "the $side made $allowance or more"
done
[[ $1 == none ]] || (($(calls client) >= operations)) || fail "the count missed some calls"
