# shellcheck shell=bash
# shellcheck disable=SC2016 # The quoted scripts are for the shells in the cluster.
# hostverbs cluster and hostverbs exec: hosts, names, networks, and how a cluster ends.
# shellcheck source=tests/cluster/harness.sh
source "$(dirname "$0")/harness.sh"

test_each_host_has_its_name_and_interfaces() {
  in_cluster 0 --hosts 3 --rails 2 <<'END'
hostname
for host in $(<"$HOSTVERBS_HOSTFILE"); do
  echo $(hostverbs exec "$host" 'hostname; ls /sys/class/net; hostname -I')
done
END
  output_is "node1
node1 eth0 lo rail1 rail2 10.0.0.1 10.1.0.1 10.2.0.1
node2 eth0 lo rail1 rail2 10.0.0.2 10.1.0.2 10.2.0.2
node3 eth0 lo rail1 rail2 10.0.0.3 10.1.0.3 10.2.0.3"
}

test_each_rail_has_a_device_even_with_the_first_hosts_environment() {
  in_cluster 0 --hosts 3 --rails 2 <<'END'
mapfile -d '' copied < <(env -0)
hostverbs exec node3 -- env "${copied[@]}" ibv_devinfo -v |
  grep -Eo 'hostverbs[0-9]+$|active_mtu.*|::ffff:[0-9.]+' | xargs
END
  output_is "hostverbs0 active_mtu: 4096 (5) ::ffff:10.1.0.3 \
hostverbs1 active_mtu: 4096 (5) ::ffff:10.2.0.3"
}

test_a_port_follows_its_rail() {
  in_cluster 0 --rails 3 <<'END'
ip link set rail1 down
ip address flush dev rail3
ibv_devinfo | grep -Eo 'PORT_[A-Z]+' | xargs
END
  output_is "PORT_DOWN PORT_ACTIVE PORT_DOWN"
}

test_names_resolve_and_there_is_no_route_out() {
  in_cluster 0 <<'END'
echo $(hostverbs exec node2 -- getent hosts node1 node2-rail1)
ip route show table main | cut -d ' ' -f 1
END
  output_is $'10.0.0.1 node1 10.1.0.2 node2-rail1\n10.0.0.0/24\n10.1.0.0/24'
}

# A closed port's refusal is a packet in each direction.
test_32_hosts_answer_on_every_network_at_once() {
  in_cluster 0 --hosts 32 --rails 2 <<'END'
hostverbs exec node32 -- bash -c 'for to in 10.{0..2}.0.{1..32}; do : <>/dev/tcp/$to/9; done' 2>&1 |
  grep -c 'connect: Connection refused' || true
END
  output_is 96
}

test_the_program_keeps_its_user_directory_and_streams() {
  local show='id -u; id -g; pwd' expected
  expected=$("${as_user[@]}" sh -c "$show")
  exits 42 "${cluster[@]}" -- hostverbs exec node2 -- sh -c "$show; cat; exit 42" <<<input
  output_is "$expected"$'\ninput'
}

test_root_keeps_its_access_to_other_users_files() {
  ((EUID == 0)) || skip "needs root"
  "${as_user[@]}" sh -c 'umask 077; echo private >file'
  exits 0 hostverbs cluster -- hostverbs exec node2 -- cat file
  output_is private
}

test_exec_passes_words_exactly_or_as_ssh_does() {
  in_cluster 0 <<'END'
hostverbs exec node2 -- printf '<%s>' 'a b' '' '$x;' -- --help
hostverbs exec " NODE2" 'x=1;' printf "'<%s>'" '"a b"' '$x'
hostverbs exec 10.1.0.2 hostverbs exec node1-rail1 hostname
END
  output_is '<a b><><$x;><--><--help><a b><1>node1'
}

test_exec_restores_the_environment_that_a_launcher_changed() {
  in_cluster 0 --memory=copy --chaos --check <<'END'
show=(sh -c 'env | grep -E "^(HOSTVERBS_|LD_PRELOAD)" | sort')
"${show[@]}" >first
env -i HOSTVERBS_WIRE=1 HOSTVERBS_MEMORY=map "LSAN_OPTIONS=$LSAN_OPTIONS" \
  "$(type -P hostverbs)" exec node2 -- "${show[@]}" >second
diff first second
cat second
END
  output_has ^HOSTVERBS_MEMORY=copy
  output_has '^HOSTVERBS_CHAOS=[0-9]+'
}

# Starts a cluster with a daemon on each host. All hold the pipe ${COPROC[0]} open.
start_daemons() {
  coproc { exec "${cluster[@]}" "$@" -- bash -c '
    for host in node1 node2; do hostverbs exec $host -- setsid -f sleep 600; done
    trap "exit 7" TERM
    echo ready
    until read -r -t 0.05; do :; done'; }
  started=$COPROC_PID
  exec {from_cluster}<&"${COPROC[0]}"
  read -r -u "$from_cluster" || fail "the cluster did not start"
}

# ends_with STATUS: the command has that status, and no process of the cluster is left.
ends_with() {
  local status=0
  wait "$started" || status=$?
  ((status == $1)) || fail "status $status, not $1"
  timeout 60 cat <&"$from_cluster" || fail "a process is left"
  # ThreadSanitizer makes and unlinks this file as a process starts, and a daemon may die in between.
  rm -f tsan.rodata.*
  [[ $(echo *) == "bin lib" ]] || fail "a file is left: $(echo *)"
}

test_nothing_is_left_when_the_program_ends() {
  start_daemons
  echo >&"${COPROC[1]}"
  ends_with 0
}

test_nothing_is_left_after_sigkill() {
  start_daemons --check
  kill -KILL "$started"
  ends_with 137
}

test_signals_reach_the_program() {
  for check in 0 1; do
    start_daemons --check=$check
    kill -TERM "$started"
    ends_with 7
  done
}

test_ends_as_the_program_does() {
  exits 138 "${cluster[@]}" -- sh -c 'kill -USR1 $$'
  refuses 127 '"absent": not found in PATH' "${cluster[@]}" -- absent
  refuses 127 '"absent": not found in PATH' "${cluster[@]}" -- hostverbs exec node2 -- absent
}

test_the_caller_gets_the_terminal_back_from_a_shell() {
  local foreground='read -ra stat </proc/$$/stat; echo "foreground: $((stat[4] == stat[7]))"'
  exits 0 env SHELL=/bin/bash script -qec "${cluster[*]} -- bash --norc -i; $foreground" /dev/null <<<exit
  output_has "foreground: 1"
}

test_bad_input_changes_nothing() {
  echo old >kept.pcap
  chmod a+w kept.pcap
  bad() { refuses 2 "$1" "${cluster[@]}" --report kept.pcap "${@:2}" -- touch started; }
  for hosts in 0 1000 -1 two 2.5; do
    bad "--hosts: \"$hosts\" is not a whole number from 1 to 128" --hosts "$hosts"
  done
  for rails in 0 17; do
    bad "--rails: \"$rails\" is not a whole number from 1 to 16" --rails "$rails"
  done
  bad "--hosts needs a value" --hosts --rails 2
  bad "--address: a cluster gives each host one device" --address 127.0.0.1
  bad "--device: a cluster gives each host one device" --device a=127.0.1.1
  bad "InfiniBand has no RoCE packets" --like infiniband
  [[ ! -e started && $(<kept.pcap) == old ]] || fail "something changed"
  refuses 2 "missing the program to run" "${cluster[@]}" --hosts 2
}

test_bad_exec() {
  refuses 2 "exec works only inside a cluster" hostverbs exec node2 -- true
  refuses 2 "missing the host" hostverbs exec
  refuses 2 "missing the program to run" hostverbs exec node2 --
  for host in node3 node0 '' .. node1/../node2; do
    refuses 2 "no host \"$host\"; its last is node2" "${cluster[@]}" hostverbs exec "$host" -- true
  done
}

test_refused_namespaces_get_a_remedy() {
  # A process whose ids are not mapped may not make a user namespace.
  refuses 125 apparmor_restrict_unprivileged_userns=0 "${as_user[@]}" unshare -U hostverbs cluster true
  error_has 'seccomp=unconfined.*--device a=127'
  refuses 125 user.max_user_namespaces "${as_user[@]}" unshare -Ur sh -c \
    'echo 0 >/proc/sys/user/max_user_namespaces && hostverbs cluster true'
  # Docker covers parts of /proc like this.
  refuses 125 "mounting /proc" "${as_user[@]}" unshare -Urm sh -c \
    'mount --bind /dev/null /proc/uptime && hostverbs cluster true'
  error_has systempaths=unconfined
}

"test_$1"
