# The distribution's UCX, libfabric and Open MPI. `scripts/test --all` adds `conda` and `applications`.
# With HOSTVERBS_CHECK=1, any of the scripts also fails on an error that the checker finds.
if(HOSTVERBS_SANITIZE)
  return()
endif()

# stack_test(NAME SCRIPT ARGUMENT...) adds stacks.NAME. These programs spin, so it takes two CPUs.
function(stack_test name script)
  add_test(NAME stacks.${name} COMMAND bash ${CMAKE_CURRENT_SOURCE_DIR}/${script} ${ARGN})
  set_tests_properties(stacks.${name} PROPERTIES
    LABELS "stacks;slow" PROCESSORS 4 TIMEOUT 300 SKIP_RETURN_CODE 77
    ENVIRONMENT BUILD_DIR=${PROJECT_BINARY_DIR})
endfunction()

stack_test(ucx.rc ucx.sh rc_verbs,ud_verbs)
stack_test(ucx.ud ucx.sh ud_verbs)
stack_test(libfabric libfabric.sh)

find_package(PkgConfig REQUIRED)
pkg_check_modules(MPI IMPORTED_TARGET ompi-c)
if(MPI_FOUND)
  add_subdirectory(${PROJECT_SOURCE_DIR}/examples/mpi ${PROJECT_BINARY_DIR}/examples/mpi)
  stack_test(mpi.one_host mpi.sh near:4)
  stack_test(mpi.two_hosts mpi.sh near:2,10.0.0.2:2)
  stack_test(mpi.checked mpi.sh near:2,10.0.0.2:2)
  set_property(TEST stacks.mpi.checked APPEND PROPERTY ENVIRONMENT HOSTVERBS_CHECK=1)
endif()
