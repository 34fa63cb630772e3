# shellcheck shell=bash
# mpich.sh near|far ucx|ofi PREFIX PROGRAM: four ranks of examples/mpi, two of them on that host,
# over that network module of the MPICH in PREFIX.
# shellcheck source=tests/stacks/counted_hosts.sh
source "$(dirname "$0")/counted_hosts.sh"

# In place of ssh. Its arguments are -x, the host and the command.
cat >agent <<END
#!/bin/sh
shift 2
exec ${on_far[*]} sh -c "\$*"
END
chmod +x agent

# Ranks on one host use the network module too, and not MPICH's own shared memory.
settings=(MPIR_CVAR_NOLOCAL=1 "MPIR_CVAR_CH4_NETMOD=$2" MPIR_CVAR_DEBUG_SUMMARY=1)
case $2 in
  ucx)
    settings+=("UCX_TLS=rc_verbs,ud_verbs,self" UCX_LOG_LEVEL=info)
    choice="tag(rc_verbs/hostverbs0:1)"
    ;;
  ofi)
    settings+=("FI_PROVIDER=verbs;ofi_rxm")
    choice="libfabric provider: verbs;ofi_rxm"
    ;;
esac
hosts=10.0.0.1:4
[[ $1 == near ]] || hosts=10.0.0.1:2,10.0.0.2:2

# -genvnone keeps the near host's HOSTVERBS_ADDRESS from the far ranks.
TMPDIR=$scratch start_side mpiexec "${on_near[@]}" "$3/bin/mpiexec.hydra" -launcher ssh \
  -launcher-exec "$scratch/agent" -iface eth0 -genvnone -hosts $hosts -n 4 env "${settings[@]}" "$4"
finish mpiexec
grep " right" mpiexec.log
grep -q "^All results of 4 ranks are right" mpiexec.log || fail "the ranks did not finish"
grep -qF "$choice" mpiexec.log || fail "MPICH did not choose the device"
! grep -Eq "UCX +(ERROR|WARN)" mpiexec.log || fail "UCX complained"
expect_rdma "$1" 256
