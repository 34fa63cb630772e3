# shellcheck shell=bash
# --check, --pcap, ps and top cover the whole cluster.
# shellcheck source=tests/cluster/harness.sh
source "$(dirname "$0")/harness.sh"

test_one_collector_hears_every_host() {
  take "$BUILD_DIR"/examples/mistakes/{still-in-use,sq-full}
  in_cluster 66 --hosts 3 --report findings.jsonl --deny still-in-use,sq-full <<'END'
hostverbs exec node2 -- still-in-use || true
env -i "$(type -P hostverbs)" exec node3 -- "$(type -P sq-full)" || true
END
  error_has 'process [0-9]+ \(client\) on node2'
  error_has 'process [0-9]+ \(client\) on node3'
  [[ $(grep -Ec '^hostverbs: [0-9]+ errors?,' stderr) == 1 ]] || fail "not one summary"
  exits 0 gojq -r '.rule + " " + .host' findings.jsonl
  output_has '^still-in-use node2$'
  output_has '^sq-full node3$'
}

test_the_capture_has_each_packet_once() {
  in_cluster 0 --pcap all.pcap <<'END'
hostverbs exec node2 -- rping -s -a 10.1.0.2 -C 1 &
eventually listens node2 7174
rping -c -a node2-rail1 -C 1
wait $!
END
  exits 0 tshark -r all.pcap -Y infiniband -T fields -e ip.src -e infiniband.bth.opcode
  output_has $'^10.1.0.1\t4$'
  output_has $'^10.1.0.2\t4$'
  # Each datagram to QP 1 has its own PSN, even if it is a retransmission.
  exits 0 tshark -r all.pcap -Y infiniband.mad -T fields -e ip.src -e infiniband.bth.psn \
    -e infiniband.mad.attributeid
  [[ -s stdout && -z $(sort stdout | uniq -d) ]] || fail "a packet is recorded twice"
}

test_link_reaches_another_host_from_a_bare_environment() {
  in_cluster 0 --rails 2 <<'END'
env -i "PATH=$PATH" "LSAN_OPTIONS=$LSAN_OPTIONS" hostverbs exec node2 -- hostverbs link 10.1.0.1 down 237>&-
for host in node1 node2; do hostverbs exec $host -- ibv_devinfo; done | grep -Eo 'PORT_[A-Z]+' | xargs
END
  output_is "PORT_DOWN PORT_ACTIVE PORT_ACTIVE PORT_ACTIVE"
}

test_ps_and_top_name_the_host() {
  in_cluster 0 --hosts 3 <<'END'
for host in 2 3; do hostverbs exec node$host -- rping -s -a 10.1.0.$host & done
eventually listens node2 7174
eventually listens node3 7174
hostverbs ps
hostverbs top --count 1 --interval 0.01 | sed 's/^/top: /'
hostverbs ps --json | gojq -c 'map(.host) | sort'
END
  for host in node2 node3; do
    output_has "^process [0-9]+ \(rping\) on $host:"
    output_has "^top: process [0-9]+ \(rping\) on $host:"
  done
  output_has '^\["node2","node3"\]$'
}

test_ps_names_the_host_from_outside() {
  coproc { exec "${cluster[@]}" -- bash -c 'hostverbs exec node2 -- rping -s -a 10.1.0.2 & read -r'; }
  # shellcheck disable=SC2317 # Called by eventually.
  shows_node2() { "${as_user[@]}" hostverbs ps | grep -E '\(rping\) on node2:' >/dev/null; }
  eventually shows_node2 || fail "ps does not show the host"
}

"test_$1"
