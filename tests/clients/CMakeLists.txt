# The distribution's own programs, unmodified, between two processes.

# script_test(NAME SCRIPT ARGUMENT...) adds clients.NAME. Most of these programs spin on both sides.
function(script_test name script)
  add_test(NAME clients.${name}
           COMMAND ${IN_OWN_NETWORK} bash ${CMAKE_CURRENT_SOURCE_DIR}/${script} ${ARGN})
  set_tests_properties(clients.${name} PROPERTIES
    LABELS clients PROCESSORS 4 TIMEOUT 300 SKIP_RETURN_CODE 77
    ENVIRONMENT BUILD_DIR=${PROJECT_BINARY_DIR})
endfunction()

# client_test(NAME EXPECT pattern CLIENT command [SERVER command] [ENV NAME=VALUE...] [SLOW])
# client.sh explains the arguments. SLOW gives the label `slow`.
function(client_test name)
  cmake_parse_arguments(PARSE_ARGV 1 ARG SLOW "EXPECT;CLIENT;SERVER" ENV)
  script_test(${name} client.sh "${ARG_EXPECT}" "${ARG_CLIENT}" "${ARG_SERVER}")
  set_property(TEST clients.${name} APPEND PROPERTY ENVIRONMENT ${ARG_ENV})
  if(ARG_SLOW)
    set_property(TEST clients.${name} APPEND PROPERTY LABELS slow)
  endif()
endfunction()

# pair_test(NAME PATTERN COMMAND ...) is for programs whose client differs by the server's address.
function(pair_test name pattern command)
  client_test(${name} EXPECT "${pattern}" SERVER "${command}" CLIENT "${command} 127.0.0.1" ${ARGN})
endfunction()

set(copying ENV HOSTVERBS_MEMORY=copy)
set(sharing ENV HOSTVERBS_MEMORY=share)

# rdma-core's examples

client_test(ibv_devinfo EXPECT "GID.* 0.*::ffff:127.0.0.1, RoCE v2" CLIENT "ibv_devinfo -v")

# More exchanges than the 500 receives that are posted at first. -c checks the data.
foreach(type rc uc ud srq)
  set(program ibv_${type}_pingpong)
  set(command "${program} -p {port} -g 0 -n 600 -c")
  pair_test(${program}.polling "^600 iters in" "${command}")
  pair_test(${program}.events "^600 iters in" "${command} -e")
  pair_test(${program}.copying "^600 iters in" "${command}" ${copying})
  pair_test(${program}.sharing "^600 iters in" "${command}" ${sharing})
endforeach()
pair_test(ibv_rc_pingpong.new_send "^600 iters in" "ibv_rc_pingpong -p {port} -g 0 -n 600 -c -N")
foreach(option odp ts dm)
  pair_test(ibv_rc_pingpong.${option} "^600 iters in"
    "ibv_rc_pingpong -p {port} -g 0 -n 600 -c --${option}")
endforeach()
pair_test(ibv_xsrq_pingpong "^success" "ibv_xsrq_pingpong -p {port} -g 0 -n 100")
pair_test(ibv_rc_pingpong.no_options "^1000 iters in" ibv_rc_pingpong ENV PORT=18515)

# perftest

# perftest_test(PROGRAM VARIANT BYTES OPTIONS ...) expects a row of results for that size.
function(perftest_test program variant bytes options)
  pair_test(${program}.${variant} "^ *${bytes} +[0-9]+ "
    "${program} -F -p {port} ${options}" ${ARGN})
endfunction()

# perftest checks no data, so each case is here for a path that no other client takes. scripts/demo
# and the counts of system calls below run the plain cases, with and without shareable memory.
perftest_test(ib_write_lat default 2 "-n 600") # It polls the last byte of each write.
perftest_test(ib_send_lat events 2 "-n 600 -e")
perftest_test(ib_send_bw srq_many_qps 65536 "-n 200 -q 16 --use-srq")
perftest_test(ib_read_bw bidirectional 65536 "-n 1000 -b")
perftest_test(ib_atomic_bw compare_and_swap 8 "-n 1000 -A CMP_AND_SWAP")
perftest_test(ib_write_bw uc 65536 "-n 1000 -c UC" SLOW)
perftest_test(ib_send_lat ud 2 "-n 600 -c UD" SLOW)
foreach(verb send write read)
  perftest_test(ib_${verb}_bw all_sizes 8388608 "-a -n 20" SLOW)
endforeach()

include(cm.cmake)

# No false errors, and no harm from chaos. To run every client so, set these variables for ctest.

set(watched ENV HOSTVERBS_CHECK=1 HOSTVERBS_CHAOS=1)
foreach(type rc uc ud srq)
  pair_test(ibv_${type}_pingpong.watched "^600 iters in"
            "ibv_${type}_pingpong -p {port} -g 0 -n 600 -c -e" ${watched})
endforeach()
perftest_test(ib_send_lat watched 2 "-n 300" ${watched})
perftest_test(ib_write_lat watched 2 "-n 300" ${watched})
perftest_test(ib_read_bw watched 65536 "-n 300" ${watched})
perftest_test(ib_atomic_bw watched 8 "-n 300" ${watched})
label_tests(extra [[^clients\.ib_.*\.watched$]] EXCEPT ib_read_bw)
rping_test(watched 127.0.0.1 "" ${watched})

# No system call per operation, in the benchmark's rows. A sanitizer's runtime makes its own.

if(NOT HOSTVERBS_SANITIZE)
  script_test(syscalls.write_lat syscalls.sh none env HOSTVERBS_MEMORY=share ib_write_lat -s 8)
  script_test(syscalls.send_lat syscalls.sh none ib_send_lat -s 8)
  script_test(syscalls.send_lat_checked syscalls.sh none env HOSTVERBS_CHECK=1 ib_send_lat -s 8)
  script_test(syscalls.write_bw syscalls.sh none env HOSTVERBS_MEMORY=share ib_write_bw -s 65536)
  script_test(syscalls.send_lat_4k syscalls.sh none ib_send_lat -s 4096)
  # The target neither polls nor has its thread help with long reads.
  script_test(syscalls.seen_when_copying syscalls.sh each ib_read_bw -s 65536)
  label_tests(extra syscalls.send_lat_checked)
  label_tests(slow "syscalls.(write_lat|write_bw|send_lat_4k|send_lat_checked|seen_when_copying)")
endif()

# These sleep on events, or end by the clock, so a second CPU would not make them end sooner.
get_directory_property(waiting TESTS)
list(FILTER waiting INCLUDE REGEX "devinfo|pingpong.(events|watched)|rping|mckey|qperf|fio")
set_tests_properties(${waiting} PROPERTIES PROCESSORS 1)
