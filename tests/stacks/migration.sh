# shellcheck shell=bash
# migration.sh near|far on|off: QEMU migrates a running guest over rdma:, from that host to the near
# one. The second argument says whether it registers all memory at first, or a chunk at a time.
guest=$(realpath "$(dirname "$0")/guest.s")
# shellcheck source=tests/network/hosts.sh
source "$(dirname "$0")/../network/hosts.sh"
declare -n on_client=on_$1

# A live migration means to send pages while the guest changes them, and sends those again.
[[ ! ${HOSTVERBS_CHECK-} ]] || export HOSTVERBS_ALLOW=send-buffer-changed

as --32 "$guest" -o guest.o
objcopy -O binary guest.o boot
head -c 64M /dev/urandom >contents

mkfifo {server,client}.in
touch {server,client}.out
qemu=(qemu-system-x86_64 -name guest -nodefaults -display none -m 128M
  -drive "file=boot,format=raw,snapshot=on")

# monitor SIDE COMMAND
monitor() { echo "$2" 1<>"$1.in"; }

# await SIDE COMMAND PATTERN: repeats the command until an answer matches.
await() {
  local end=$((SECONDS + 60)) start
  start=$(($(stat --format %s "$1.out") + 1))
  until grep -Eaq -- "$3" <(tail -c "+$start" "$1.out"); do
    ((SECONDS < end)) || fail "the $1 never said: $3"
    monitor "$1" "$2"
    sleep 0.1
  done
}

await_count() { await "$1" "xp /1wx 0x80000" ": 0x0*[1-9a-f]"; }

# save SIDE FILE
save() {
  monitor "$1" "pmemsave 0 $((128 << 20)) $2"
  await "$1" "info name" "^guest"
}

server=("${on_near[@]}" "${qemu[@]}" -monitor pipe:server -S -incoming rdma:10.0.0.1:4444)
pair_ready=cm_listens start_server 4444
start_side client "${on_client[@]}" "${qemu[@]}" -monitor pipe:client \
  -device loader,file=contents,addr=$((32 << 20)),force-raw=on
await_count client

monitor client "migrate_set_capability rdma-pin-all $2"
monitor client "migrate -d rdma:10.0.0.1:4444"
await client "info migrate" "status: (completed|failed)"
grep -aq "status: completed" client.out || fail "the migration failed"
await server "info status" "VM status: paused[^ ]*$"

save client sent
save server received
cmp sent received || fail "the guest's memory changed on the way"
cmp --ignore-initial 32M:0 --bytes 64M received contents || fail "the guest lost its contents"

monitor server cont
sleep 0.5
save server later
! cmp -s received later || fail "the guest does not run on"
grep -aE "^(total time|transferred ram|dirty sync count):" client.out | tail -n 3

monitor client quit
finish_side client
monitor server quit
finish_side server
