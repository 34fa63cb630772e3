# shellcheck shell=bash disable=SC2016 # The inner shells expand what is in single quotes.
# The command line of `hostverbs link`, and how long its settings last.
# shellcheck source=tests/link/harness.sh
source "$(dirname "${BASH_SOURCE[0]}")/harness.sh"

a=${ip[1]} b=${ip[2]}
devices=(--device "one=$a" --device "two=$b")

# A run that never opens its devices.
start_idle_run() {
  start_side idle "${hv[@]}" run "${devices[@]}" -- sleep 100
  eventually "${hv[@]}" link "$a"
}

test_settings_add_up_and_are_listed() {
  start_idle_run
  exits 0 "${hv[@]}" link "$a" delay=200us rate=25Gbit
  output_is ""
  exits 0 "${hv[@]}" link " $a " "Drop = 0.5 %" RATE=1.5mbit/s
  exits 0 "${hv[@]}" link "$b" down
  exits 0 "${hv[@]}" link "$b" --to "$a" cut
  exits 0 "${hv[@]}" link "$a" --to "$b" delay=1s
  exits 0 "${hv[@]}" link
  output_has "^one +$a +\* +up +delay=200us rate=1.5Mbit drop=0.5%$"
  output_has "^two +$b +\* +down +-$"
  output_has "^two +$b +$a +down +cut delay=1s$"
  exits 0 "${hv[@]}" link "$a" --json
  output_is '[{"device":"one","address":"'"$a"'","to":null,"state":"up","cut":false,"delay_ns":200000,"bits_per_second":1500000,"drop":0.005}]'

  exits 0 "${hv[@]}" link "$a" delay=0 rate=none --json
  output_has '"delay_ns":0,"bits_per_second":null,"drop":0.005'
  exits 0 "${hv[@]}" link "$a" clear
  exits 0 "${hv[@]}" link "$b"
  [[ $(output | wc -l) == 2 ]] || fail "clearing one end has left the pair's settings"
  exits 0 "${hv[@]}" link "$b" clear --json
  output_has '"state":"up"'
}

test_bad_input_changes_nothing() {
  start_idle_run
  local link=("${hv[@]}" link) word
  refuses 2 "has the address ${ip[5]}" "${link[@]}" "${ip[5]}" cut
  refuses 2 "has the address ${ip[5]}" "${link[@]}" "$a" --to "${ip[5]}" cut
  for word in one cut 0.0.0.0 224.0.0.1; do
    refuses 2 "\"$word\" is not the IP address" "${link[@]}" "$word" down
  done
  for word in 200 5min -1ms 61s nanms; do
    refuses 2 "\"$word\" is not a delay" "${link[@]}" "$a" cut "delay=$word"
  done
  for word in 25 25gbps 25gb/s 0 1bit infgbit; do
    refuses 2 "\"$word\" is not a rate" "${link[@]}" "$a" cut "rate=$word"
  done
  for word in 0.5 101% -1% +1% nan% 1e-999% 1e999%; do
    refuses 2 "\"$word\" is not a share" "${link[@]}" "$a" cut "drop=$word"
  done
  refuses 2 "the choices are down, up, cut" "${link[@]}" "$a" cut jitter=1ms
  refuses 2 "delay needs a value" "${link[@]}" "$a" delay 200us
  refuses 2 "cut takes no value" "${link[@]}" "$a" cut=1
  refuses 2 "delay is given twice" "${link[@]}" "$a" delay=1ms delay=2ms
  refuses 2 "clear does not go with" "${link[@]}" "$a" cut clear
  refuses 2 "down does not go with" "${link[@]}" "$a" down up
  refuses 2 "with --to, use cut" "${link[@]}" "$a" --to "$b" down
  refuses 2 "--to needs an address and a setting" "${link[@]}" "$a" --to "$b"
  exits 0 "${link[@]}" "$a"
  [[ $(output | tail -n +2) =~ ^one\ +$a\ +\*\ +up\ +-$ ]] || fail "bad input has changed the link"
}

test_a_setting_holds_for_later_processes_and_ends_with_the_run() {
  # The second program is started as Python and ssh start theirs, with no inherited descriptor.
  exits 0 "${hv[@]}" run "${devices[@]}" -- bash -c '
    hostverbs link "$0" down && ibv_devinfo -d one && ibv_devinfo -d two &&
      (eval "exec ${HOSTVERBS_FABRIC%:*}<&-" && sh -c "ibv_devinfo -d one; true") && true' "$a"
  [[ $(output | grep -o 'PORT_[A-Z]*' | xargs) == "PORT_DOWN PORT_ACTIVE PORT_DOWN" ]] ||
    fail "wrong port states"
  refuses 2 "has the address $a" "${hv[@]}" link "$a" up
  exits 0 "${hv[@]}" run "${devices[@]}" -- ibv_devinfo -d one
  output_has PORT_ACTIVE
}

test_another_user_is_left_alone() {
  ((EUID == 0)) || skip "needs two users"
  start_idle_run
  refuses 2 "has the address $a" hostverbs link "$a" down
}

test_the_default_device_has_the_hosts_addresses() {
  # `link 127.0.0.1 down` would also reach this user's other runs in the same network namespace.
  [[ $(ip -o link | wc -l) == 1 && $EUID == 0 ]] || skip "needs a network of its own"
  exits 0 "${hv[@]}" run -- sh -c 'hostverbs link 127.0.0.1 down && ibv_devinfo && hostverbs link'
  output_has PORT_DOWN
  output_has '^hostverbs0 +127.0.0.1 +\* +down'
  refuses 2 "has the address $a" "${hv[@]}" run -- hostverbs link "$a" down
}

needs_clusters() {
  "${as_user[@]}" unshare -Urnpf --mount-proc sh -c 'mount -r -t sysfs sysfs /sys' ||
    skip "this system refuses user namespaces, or mounts in them"
}

# The outer cluster hides the clusters of other tests.
test_a_setting_from_outside_reaches_one_cluster_at_most() {
  needs_clusters
  exits 0 "${hv[@]}" cluster --hosts 1 -- bash -ec '
    for hosts in 2 3; do
      hostverbs cluster --hosts $hosts -- hostverbs run --address 127.0.0.1 -- sh -c "
        touch ready$hosts; until [ -e done ]; do sleep 0.01; done; hostverbs link >links$hosts" &
    done
    until [[ -e ready2 && -e ready3 ]]; do sleep 0.01; done
    for address in 10.1.0.{1,2,3} 127.0.0.1; do hostverbs link $address down 2>&1 || true; done
    touch done
    wait'
  output_has '2 runs in other network namespaces have 10.1.0.2'
  output_has 'no device .* has the address 127.0.0.1'
  [[ $(awk '$4 == "down" { print FILENAME, $2 }' links2 links3) == "links3 10.1.0.3" ]] ||
    fail "the wrong links are down"
}

test_any_host_of_a_cluster_can_type_it() {
  needs_clusters
  exits 0 "${hv[@]}" cluster --hosts 3 --rails 2 -- bash -ec '
    hostverbs exec node2 -- stdbuf -oL ibv_asyncwatch -d hostverbs1 >events &
    until grep -q "async event FD" events; do sleep 0.01; done
    hostverbs exec node3 -- hostverbs link 10.2.0.2 down
    until grep -q IBV_EVENT_PORT_ERR events; do sleep 0.01; done
    hostverbs link 10.1.0.3 down
    hostverbs exec node3 -- ibv_devinfo -d hostverbs0
    hostverbs link 10.1.0.1 --to 10.1.0.9 cut || echo refused
    hostverbs link'
  output_has PORT_DOWN
  output_has '^refused'
  [[ $(output | grep -c '^hostverbs[01] .* up ') == 4 ]] || fail "not four of six links are up"
}

"test_$1"
