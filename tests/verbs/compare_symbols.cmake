# Checks that the library OURS can stand in for THEIRS, and that it exports nothing else that could
# displace a symbol of the program it is preloaded into. WRAPPERS matches the libc calls it may wrap.
cmake_minimum_required(VERSION 3.22)

function(exported library out)
  execute_process(COMMAND ${NM} --dynamic --defined-only --with-symbol-versions ${library}
                  OUTPUT_VARIABLE text COMMAND_ERROR_IS_FATAL ANY)
  string(REGEX MATCHALL "[^\n]+" lines "${text}")
  # Absolute symbols only name the version nodes.
  list(FILTER lines EXCLUDE REGEX " A ")
  list(TRANSFORM lines REPLACE "^.* " "")
  set(${out} ${lines} PARENT_SCOPE)
endfunction()

exported(${OURS} ours)
exported(${THEIRS} theirs)

set(missing ${theirs})
list(FILTER missing INCLUDE REGEX "@@")
if(NOT missing)
  message(FATAL_ERROR "${THEIRS} has no versioned symbols")
endif()
# A private symbol is in many nodes of ours, and only one of them can be its default.
list(TRANSFORM missing REPLACE "@@IBVERBS_PRIVATE" "@IBVERBS_PRIVATE")
list(TRANSFORM ours REPLACE "@@IBVERBS_PRIVATE" "@IBVERBS_PRIVATE")
list(REMOVE_ITEM missing ${ours})
if(missing)
  message(SEND_ERROR "not exported: ${missing}")
endif()

set(extra ${ours})
list(FILTER extra EXCLUDE REGEX "@(IBVERBS_PRIVATE_[0-9]+|HOSTVERBS_PRIVATE)$")
list(FILTER extra EXCLUDE REGEX "^(${WRAPPERS})(@|$)")
list(FILTER extra EXCLUDE REGEX "^__odr_asan")
list(REMOVE_ITEM extra ${theirs})
# Verbs of a newer rdma-core are welcome, in version nodes that the system's library lacks.
foreach(symbol IN LISTS extra)
  if(symbol MATCHES "^[a-z0-9_]+(@@[A-Z]+_1\\.[0-9]+)$")
    string(FIND "${theirs};" "${CMAKE_MATCH_1};" position)
    if(position EQUAL -1)
      list(REMOVE_ITEM extra ${symbol})
    endif()
  endif()
endforeach()
if(extra)
  message(SEND_ERROR "exported without need: ${extra}")
endif()
