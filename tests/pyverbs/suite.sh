#!/usr/bin/env bash
# Runs rdma-core's tests, but for those of particular adapters. None may fail, and one may be
# skipped only for what docs/compatibility.md lists as absent.

# Their ports are fixed, so they get a network of their own if they can.
if [[ ! ${IN_NAMESPACE-} ]] && unshare -Urn true; then
  IN_NAMESPACE=1 PATH=$PATH:/usr/sbin exec unshare -Urn bash "$0"
fi
[[ ! ${IN_NAMESPACE-} ]] || ip link set lo up
# shellcheck source=tests/clients/harness.sh
source "$(dirname "$0")/../clients/harness.sh"

suite=/usr/share/doc/rdma-core/tests
if [[ ! -d $suite ]]; then
  echo "skipped: there is no $suite"
  exit 77
fi
cp -r "$suite" tests
find tests -name '*.gz' -exec gunzip {} +
rm tests/test_{mlx5,efa,cuda}*
least=130
if [[ ${HOSTVERBS_WIRE-} ]]; then
  # One of them rejects and leaves by _exit, so nobody repeats that packet if it is lost.
  rm tests/test_rdmacm.py
  least=120
fi
chmod -R a+rX tests

"${on_device[@]}" /usr/bin/python3 -B tests/run_tests.py -v >suite.log 2>&1 || fail "tests failed"

# The last is no feature: those tests want the host to have reserved huge pages.
absent='Raw Packet|QP type 8|root on Ethernet|dmabuf|dma-buf|[Ii]mport|Tag Matching|huge pages'
! grep ' skipped ' suite.log | grep -Ev "$absent" || fail "these tests were skipped"
tail -n 3 suite.log
passed=$(($(grep -Po '^Ran \K\d+' suite.log) - $(grep -c ' skipped ' suite.log)))
((passed >= least)) || fail "only $passed tests passed"
