# Programs that connect through librdmacm.

# cm_test(NAME PATTERN SERVER CLIENT ...) is for a server that listens on a port of the CM.
function(cm_test name pattern server client)
  client_test(${name} EXPECT "${pattern}" SERVER "${server}" CLIENT "${client}"
              ENV READY=cm_listens ${ARGN})
endfunction()

# rdma-core's examples

# rping_test(VARIANT ADDRESS OPTIONS ...). -V checks the data.
function(rping_test variant address options)
  set(command "rping -a ${address} -p {port} -C 20 -V ${options}")
  cm_test(rping.${variant} "^ping data: rdma-ping-19:" "${command} -s" "${command} -c -v"
          ENV ADDRESS=${address} ${ARGN})
endfunction()

rping_test(default 127.0.0.1 "")
rping_test(own_qp 127.0.0.1 -q)
rping_test(persistent 127.0.0.1 -P ENV CLIENTS=3)
rping_test(ipv6 ::1 "")

set(command "ucmatose -p {port} -c 50")
cm_test(ucmatose.default "^return status 0" "${command} -b 127.0.0.1" "${command} -s 127.0.0.1")
cm_test(ucmatose.migrating "^return status 0" "${command} -m -b 127.0.0.1"
        "${command} -m -s 127.0.0.1")
cm_test(udaddy "^return status 0" "udaddy -b 127.0.0.1" "udaddy -s 127.0.0.1" ENV PORT=7174)
cm_test(rdma_client "^rdma_client: end 0" "rdma_server -p {port} -s 127.0.0.1"
        "rdma_client -p {port} -s 127.0.0.1")

# The sender sleeps for three seconds after joining. The receiver ends only when it has everything.
set(command "mckey -m 239.255.0.1 -b 127.0.0.1")
client_test(mckey EXPECT "^return status 0" SERVER "${command}" CLIENT "${command} -s"
            ENV READY=has_started SLOW)

# perftest

perftest_test(ib_send_lat cm 2 "-R -n 600" ENV READY=cm_listens)
perftest_test(ib_read_bw cm_many_qps 65536 "-R -n 200 -q 4" ENV READY=cm_listens SLOW)

# qperf, whose server is reached by TCP and opens the CM in a child for each test.

foreach(test rc_bw rc_bi_bw rc_lat rc_rdma_read_bw rc_rdma_read_lat rc_rdma_write_bw
             rc_rdma_write_lat rc_rdma_write_poll_lat rc_compare_swap_mr rc_fetch_add_mr
             ver_rc_compare_swap ver_rc_fetch_add)
  set(options "-cm1 -t 1")
  if(test STREQUAL rc_bi_bw)
    # It polls only half of its CQ for each event, so both sides can end up asleep.
    string(APPEND options " -cp1")
  endif()
  client_test(qperf.${test} EXPECT "^ +(bw|latency|msg_rate) += +[1-9]" SERVER "qperf -lp {port}"
              CLIENT "qperf 127.0.0.1 -lp {port} ${options} ${test} quit" SLOW)
endforeach()

# fio, whose client sleeps for half a second after connecting. Its sends allow no RNR retries and
# can outrun the receiver, so they are left out.

foreach(verb write read)
  set(command "fio --name=${verb} --ioengine=rdma --port={port} --bs=64k --size=4m")
  cm_test(fio.${verb} "io=4096KiB" "${command} --rw=read --iodepth=16"
          "${command} --rw=write --hostname=127.0.0.1 --verb=${verb}" SLOW)
endforeach()
