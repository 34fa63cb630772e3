# shellcheck shell=bash
# ceph.sh near|far TREE: a monitor and two OSDs keep objects for `rados`, all with async+rdma. The
# second OSD and the client are on that host. TREE holds Debian's Ceph.
# shellcheck source=tests/stacks/counted_hosts.sh
source "$(dirname "$0")/counted_hosts.sh"
declare -n on_client=on_$1
client_address=10.0.0.1
[[ $1 == near ]] || client_address=10.0.0.2

libraries=$2/usr/lib/x86_64-linux-gnu
export LD_LIBRARY_PATH=$2/usr/lib:$libraries:$libraries/ceph:$2/lib/x86_64-linux-gnu
export PATH=$2/usr/bin:$PATH
export PYTHONPATH=$2/usr/lib/python3/dist-packages CEPH_CONF=$scratch/ceph.conf

# Ceph posts a last send when it closes a connection, even if that one's QP is still in INIT.
if [[ ${HOSTVERBS_CHECK-} ]]; then
  export HOSTVERBS_SUPPRESS=$scratch/suppressions
  echo 'bad-call:^RDMAConnectedSocketImpl::fin$' >"$HOSTVERBS_SUPPRESS"
fi

fsid=$(</proc/sys/kernel/random/uuid)
# Few buffers and no polling let five programs share a small machine. TCP only sets connections up.
cat >ceph.conf <<END
[global]
fsid = $fsid
mon_host = v2:10.0.0.1:3300
ms_bind_msgr1 = false
ms_type = async+rdma
ms_async_rdma_device_name = hostverbs0
ms_async_rdma_polling_us = 0
ms_async_rdma_send_buffers = 128
ms_async_rdma_receive_buffers = 1024
ms_async_rdma_receive_queue_len = 256
auth_cluster_required = none
auth_service_required = none
auth_client_required = none
run_dir = $scratch
crash_dir = $scratch
pid_file = $scratch/\$type\$id.pid
admin_socket =
log_to_file = false
mon_cluster_log_to_file = false
plugin_dir = $libraries/ceph
erasure_code_dir = $libraries/ceph/erasure-code
osd_class_dir = $libraries/rados-classes
mon_data = $scratch/mon
mon_data_avail_crit = 0
osd_data = $scratch/osd\$id
osd_objectstore = memstore
osd_crush_chooseleaf_type = 0
osd_pool_default_size = 2
[osd.0]
public_addr = 10.0.0.1
[osd.1]
public_addr = $client_address
END

# client COMMAND...
client() {
  start_side client "${on_client[@]}" "$@"
  finish client
}

monmaptool --create --fsid "$fsid" --addv a "[v2:10.0.0.1:3300]" monmap &>setup.log ||
  fail monmaptool
"${on_near[@]}" ceph-mon -i a --mkfs --monmap monmap &>>setup.log || fail "ceph-mon --mkfs"
start_side mona "${on_near[@]}" ceph-mon -i a -f

# start_osd ID PREFIX...
start_osd() {
  local uuid
  uuid=$(</proc/sys/kernel/random/uuid)
  mkdir "osd$1"
  client ceph osd new "$uuid" "$1"
  "${@:2}" ceph-osd -i "$1" --mkfs --osd-uuid "$uuid" --no-mon-config &>>setup.log ||
    fail "ceph-osd --mkfs"
  start_side "osd$1" "${@:2}" ceph-osd -i "$1" -f
}
start_osd 0 "${on_near[@]}"
start_osd 1 "${on_client[@]}"
client ceph osd pool create objects 8

# A write waits until both OSDs are up and have the object.
for size in 1 70001 32M; do
  head -c $size /dev/urandom >written
  client rados -p objects put "object$size" written
  client rados -p objects get "object$size" copy
  cmp written copy || fail "an object of $size bytes changed on the way"
done
expect_rdma "$1" 32

# `timeout` would pass the signal on twice, and the second kills a daemon.
for daemon in osd1 osd0 mona; do
  kill "$(<$daemon.pid)"
  finish $daemon
done
