# shellcheck shell=bash
# The distribution's Open MPI, UCX and libfabric in a cluster, and examples/failover.
# shellcheck source=tests/cluster/harness.sh
source "$(dirname "$0")/harness.sh"
skip_if_sanitized

test_open_mpi_on_four_hosts() {
  [[ -e $BUILD_DIR/examples/mpi/checked ]] || skip "the build found no Open MPI"
  take "$BUILD_DIR/examples/mpi/checked" "$sources/examples/mpi/verbs-only.conf"
  in_cluster 0 --hosts 4 --rails 2 <<'END'
mpirun=(mpirun --allow-run-as-root --bind-to none --mca plm_rsh_agent "hostverbs exec"
  --hostfile "$HOSTVERBS_HOSTFILE" --map-by node -np 4)
"${mpirun[@]}" hostname | sort | xargs
"${mpirun[@]}" --tune bin/verbs-only.conf -x UCX_LOG_LEVEL=info checked
END
  output_has "^node1 node2 node3 node4$"
  output_has "^All results of 4 ranks are right"
  output_has "\[node4:.*rc_verbs/hostverbs0:1.*rc_verbs/hostverbs1:1"
  ! grep -E "UCX +(ERROR|WARN)" stdout stderr || fail "UCX complained"
}

# With UCX's own choice of transports.
test_ucx_stripes_over_both_rails() {
  in_cluster 0 --rails 2 <<'END'
perftest=(ucx_perftest -t tag_bw -s 4000000 -n 10 -w 0)
hostverbs exec node2 -- "${perftest[@]}" >server.log &
eventually listens node2 13337
"${perftest[@]}" node2 >client.log
wait $!
cat /sys/class/infiniband/hostverbs{0,1}/ports/1/counters/port_xmit_data
END
  # The counters are in units of four bytes. Each rail must have had a third of the 40 MB.
  [[ $(output | awk '4 * $1 > 40e6 / 3' | wc -l) == 2 ]] || fail "a rail carried too little"
}

test_fi_pingpong_between_two_hosts() {
  in_cluster 0 --hosts 4 --rails 2 <<'END'
pingpong=(fi_pingpong -p verbs -e msg -S 100000 -I 20 -c)
hostverbs exec node2 -- "${pingpong[@]}" &
eventually listens node2 47592
hostverbs exec node3 -- "${pingpong[@]}" node2
wait $!
END
  [[ $(grep -Ec "^[0-9.km]+ +20 +=20 " stdout) == 2 ]] || fail "a side has no result"
}

test_failover_survives_the_loss_of_each_rail() {
  take "$BUILD_DIR/examples/failover/failover" "$sources/examples/failover/flap.sh"
  exits 0 "${cluster[@]}" --rails 2 -- flap.sh failover
  output_has "^rail 1 is lost: transport retry counter exceeded"
  output_has "^rail 2 is lost: transport retry counter exceeded"
  output_has "^received $(sed -n 's/^sent //p' stdout), all intact"
}

"test_$1"
