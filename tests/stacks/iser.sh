# shellcheck shell=bash
# iser.sh near|far: tgt serves a disk over iSER, to libiscsi on the same host or on the other.
# shellcheck source=tests/network/hosts.sh
source "$(dirname "$0")/../network/hosts.sh"
declare -n on_client=on_$1

export TGT_IPC_SOCKET=$scratch/tgtd
target=iqn.2000-01.test:disk
us=iqn.2000-01.test:initiator
url=iser://10.0.0.1/$target/1

head -c 32M /dev/urandom >disk
head -c 32M /dev/urandom >new

server=("${on_near[@]}" tgtd --foreground --iser pool_sz_mb=128)
pair_ready=cm_listens start_server 3260
administer() { tgtadm --lld iser --tid 1 "$@"; }
administer --op new --mode target --targetname $target
administer --op new --mode logicalunit --lun 1 --backing-store "$scratch/disk"
administer --op bind --mode target --initiator-address ALL
# Over iSER tgt wants the name to be listed too.
administer --op bind --mode target --initiator-name $us

# initiator PATTERN COMMAND...
initiator() {
  echo "$2"
  start_side client "${on_client[@]}" "${@:2}"
  finish_side client
  [[ ! $1 ]] || grep -Eq -- "$1" client.log || fail "no line of the client's matches: $1"
}

initiator "Product:VIRTUAL-DISK" iscsi-inq -i $us $url
initiator "Total size:33554432" iscsi-readcapacity16 -i $us $url
initiator "iops average" iscsi-perf -i $us -t 1 $url
# qemu-img reaches the disk through libiscsi, which takes at most 256 KiB a command over iSER.
image=driver=blkdebug,max-transfer=256k
for option in driver=iscsi transport=iser portal=10.0.0.1 target=$target lun=1 initiator-name=$us; do
  image+=,image.$option
done
initiator "" qemu-img convert --image-opts "$image" -O raw copy
cmp disk copy || fail "the data changed on the way from the disk"
initiator "" qemu-img convert -n -f raw new --target-image-opts "$image"
cmp new disk || fail "the data changed on the way to the disk"
# The Async tests are left out: libiscsi crashes with more than 256 commands in flight.
for test in {Read10,Write10}.{Simple,BeyondEol} Verify10.Mismatch; do
  initiator "asserts( +[1-9][0-9]*){3} +0 " iscsi-test-cu -i $us -I $us --dataloss --test "SCSI.$test" $url
done

# A session lasts until its TIMEWAIT_EXIT, and tgt crashes if it is made to drop one sooner.
sleep 2
administer --op delete --mode target
tgtadm --op delete --mode system
finish_side server
