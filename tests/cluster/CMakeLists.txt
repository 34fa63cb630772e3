shell_suites(cluster hosts tools stacks)
# These programs spin.
set_tests_properties(
  cluster.stacks.open_mpi_on_four_hosts cluster.stacks.ucx_stripes_over_both_rails
  cluster.stacks.fi_pingpong_between_two_hosts cluster.stacks.failover_survives_the_loss_of_each_rail
  PROPERTIES LABELS "cluster;slow" PROCESSORS 4 TIMEOUT 300)
