#!/usr/bin/env bash
# Sends from node1 to node2 over two rails, and breaks and mends each rail in turn:
#   hostverbs cluster --rails 2 -- examples/failover/flap.sh build/examples/failover/failover
set -euo pipefail
failover=${1:?usage: flap.sh PATH_OF_FAILOVER}
rails=(10.1.0.2 10.2.0.2)

hostverbs exec node2 -- "$failover" receive "${rails[@]}" &
receiver=$!
coproc "$failover" send "${rails[@]}"
sender=$COPROC_PID
exec {news}<&"${COPROC[0]}"

# await TEXT: shows the sender's lines, up to the first that has the text.
await() {
  local line
  while read -r -t 60 -u "$news" line; do
    echo "$line"
    [[ $line != *"$1"* ]] || return 0
  done
  echo "the sender never said: $1" >&2
  return 1
}

link() {
  echo "\$ hostverbs link $*"
  hostverbs link "$@"
}

await "carries data"
await "carries data"

link 10.1.0.2 down
await "rail 1 is lost"
link 10.1.0.2 up
await "rail 1 carries data"

link 10.2.0.1 --to 10.2.0.2 cut
await "rail 2 is lost"
link 10.2.0.1 --to 10.2.0.2 clear
await "rail 2 carries data"

# The end of its input stops the sender.
to_sender=${COPROC[1]}
exec {to_sender}>&-
await sent
wait "$sender"
wait "$receiver"
