# shellcheck shell=bash
# torch_rpc.sh near|far TREE: two workers of torch_rpc.py, the second on that host. TREE holds
# Debian's PyTorch.
program=$(realpath "$(dirname "$0")/torch_rpc.py")
# shellcheck source=tests/stacks/counted_hosts.sh
source "$(dirname "$0")/counted_hosts.sh"
declare -n on_second=on_$1

libraries=$2/usr/lib/x86_64-linux-gnu
worker=(env "LD_LIBRARY_PATH=$2/usr/lib:$libraries:$libraries/blas:$libraries/lapack"
  "PYTHONPATH=$2/usr/lib/python3/dist-packages" OMP_NUM_THREADS=1 TP_SOCKET_IFNAME=eth0
  GLOO_SOCKET_IFNAME=eth0 /usr/bin/python3 "$program")

start_side rank0 "${on_near[@]}" "${worker[@]}" 0 "$scratch/meeting"
start_side rank1 "${on_second[@]}" "${worker[@]}" 1 "$scratch/meeting"
for rank in 1 0; do
  finish rank$rank
  grep "^All results of rank $rank are right" rank$rank.log || fail "rank $rank did not finish"
done
expect_rdma "$1" 192
