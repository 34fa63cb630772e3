# private_library(TARGET SONAME SOURCES...) makes a library that the command preloads. It lives in
# other people's processes, so it brings its own C++ runtime, hides it, and is never unloaded.
function(private_library target soname)
  add_library(${target} SHARED ${ARGN})
  set_target_properties(${target} PROPERTIES
    PREFIX "" SUFFIX "" OUTPUT_NAME ${soname} BUILD_WITH_INSTALL_RPATH ON INSTALL_RPATH $ORIGIN
    LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/${HOSTVERBS_PRIVATE_DIR})
  target_link_options(${target} PRIVATE LINKER:-z,nodelete,-z,now,--gc-sections,--exclude-libs,ALL)
  if(NOT HOSTVERBS_SANITIZE)
    target_link_options(${target} PRIVATE $<$<LINK_LANGUAGE:CXX>:-static-libstdc++>
                                          LINKER:-z,defs,--as-needed)
  endif()
  install(TARGETS ${target} LIBRARY DESTINATION ${HOSTVERBS_PRIVATE_DIR})
endfunction()

# alias_library(TARGET SONAME) makes an empty library that needs TARGET. Preloaded, it answers a
# dlopen of the name without a number, which would otherwise find the system's library.
function(alias_library target soname)
  file(CONFIGURE OUTPUT empty.c CONTENT "")
  private_library(${target}_alias ${soname} ${CMAKE_CURRENT_BINARY_DIR}/empty.c)
  target_link_libraries(${target}_alias PRIVATE -Wl,--no-as-needed ${target} -Wl,--as-needed)
  # Every program loads it, so it has as few pages and mappings as can be.
  target_link_options(${target}_alias PRIVATE -nostartfiles LINKER:-z,noseparate-code)
endfunction()

include(vendor.cmake)

private_library(ibverbs libibverbs.so.1
  buffer.cpp cm_connect.cpp cm_events.cpp cm_qp.cpp cq.cpp device_list.cpp kernel.cpp lacking.cpp
  multicast.cpp names.cpp observed.cpp open.cpp pd.cpp qp.cpp query.cpp vendor.cpp
  ../shim/device_files.cpp ../shim/folders.cpp
  ../shim/leaving.cpp ../shim/memory.cpp ../shim/paths.cpp ../shim/sync.cpp)
if(NOT HOSTVERBS_SANITIZE)
  target_sources(ibverbs PRIVATE ../shim/sanitizers.cpp)
  # TSan knows our calls by their return address, which a tail call would make the program's.
  target_compile_options(ibverbs PRIVATE -fno-optimize-sibling-calls)
endif()
# These pass the program's calls on by tail calls, in every build. They may run before a sanitizer.
# They keep frame pointers, by which AddressSanitizer records where a block was freed.
set(memory_wrappers ../shim/aligned.cpp ../shim/closing.cpp ../shim/heap.cpp ../shim/mappings.cpp
                    ../shim/signals.cpp)
target_sources(ibverbs PRIVATE ${memory_wrappers})
set_source_files_properties(${memory_wrappers} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON
  COMPILE_OPTIONS "-O2;-foptimize-sibling-calls;-fno-lto;-fno-builtin;-fno-omit-frame-pointer;-fno-sanitize=all")
if(HOSTVERBS_SANITIZE)
  set_source_files_properties(${memory_wrappers} PROPERTIES COMPILE_DEFINITIONS HOSTVERBS_SANITIZED)
endif()
# A block goes back to the allocator that malloc led to, which may stand before us.
target_link_options(ibverbs PRIVATE
  LINKER:--export-dynamic-symbol=free,--export-dynamic-symbol=realloc,--export-dynamic-symbol=aligned_alloc)
# ThreadSanitizer follows descriptors, so where it stands before us it must see our closes too.
target_link_options(ibverbs PRIVATE LINKER:--export-dynamic-symbol=close)
# Its assembly names its functions, which the link-time optimizer would not notice.
set_source_files_properties(vendor.cpp PROPERTIES COMPILE_OPTIONS -fno-lto)
target_include_directories(ibverbs PRIVATE ${PROJECT_SOURCE_DIR}/src ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(ibverbs PRIVATE hv_transport hv_cm hv_check hv_sysfs)
# A flush calls whichever msync the process has, which may not be ours.
target_link_options(ibverbs PRIVATE
  LINKER:-Bsymbolic-functions,--export-dynamic-symbol=msync,--version-script=${CMAKE_CURRENT_BINARY_DIR}/libibverbs.map)
set_property(TARGET ibverbs PROPERTY LINK_DEPENDS ${CMAKE_CURRENT_BINARY_DIR}/libibverbs.map)
# It needs no library of ours, and the search for the others would delay every program's start.
set_property(TARGET ibverbs PROPERTY INSTALL_RPATH "")
alias_library(ibverbs libibverbs.so)

include(rdmacm.cmake)

private_library(rdmacm librdmacm.so.1 rdmacm.cpp)
target_include_directories(rdmacm PRIVATE ${PROJECT_SOURCE_DIR}/src ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(rdmacm PUBLIC ibverbs)
target_link_options(rdmacm PRIVATE LINKER:--version-script=${CMAKE_CURRENT_BINARY_DIR}/librdmacm.map)
set_property(TARGET rdmacm PROPERTY LINK_DEPENDS ${CMAKE_CURRENT_BINARY_DIR}/librdmacm.map)
alias_library(rdmacm librdmacm.so)
