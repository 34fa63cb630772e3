# shellcheck shell=sh
# own_network.sh COMMAND...: runs a test in a network namespace that has only loopback, so that tests
# which run at the same time share no port. Without the privilege, the test uses the host's loopback.
unshare --net true 2>/dev/null || exec "$@"
# shellcheck disable=SC2016 # The inner shell expands these.
exec unshare --net sh -c 'PATH=$PATH:/usr/sbin ip link set lo up && exec "$@"' sh "$@"
