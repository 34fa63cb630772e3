# shellcheck shell=bash
# mpi.sh HOSTS: runs examples/mpi with four ranks, on the hosts of hosts.sh that are named as
# mpirun's --host takes them.
example=$(realpath "$(dirname "$0")/../../examples/mpi")
# shellcheck source=tests/network/hosts.sh
source "$(dirname "$0")/../network/hosts.sh"

# In place of ssh. Its first argument is the host.
cat >agent <<END
#!/bin/sh
shift
exec ${on_far[*]} sh -c "\$*"
END
chmod +x agent

TMPDIR=$scratch start_side client "${on_near[@]}" mpirun --allow-run-as-root --bind-to none \
  --mca plm_rsh_agent "$scratch/agent" --host "$1" --tune "$example/verbs-only.conf" \
  -x UCX_LOG_LEVEL=info "$BUILD_DIR/examples/mpi/checked"
finish_side client
grep -v " UCX " client.log
grep -q "^All results of 4 ranks are right" client.log || fail "the ranks did not finish"
for lane in tag rma; do
  grep -qF "$lane(rc_verbs/hostverbs0:1)" client.log || fail "UCX chose no $lane lane on the device"
done
! grep -Eq "UCX +(ERROR|WARN)" client.log || fail "UCX complained"
