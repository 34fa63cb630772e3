# hostverbs_layer(NAME [FOLDER ...] SOURCES ... USES ...) makes the static library hv_NAME from
# src/FOLDER, or from src/NAME.
#
# Each layer has an include root that holds only a link to its own folder. Including a header of a
# layer that USES does not reach is therefore a compile error.
function(hostverbs_layer name)
  cmake_parse_arguments(ARG "" FOLDER "SOURCES;USES" ${ARGN})
  if(NOT ARG_FOLDER)
    set(ARG_FOLDER ${name})
  endif()
  set(root ${PROJECT_BINARY_DIR}/layers/${ARG_FOLDER})
  file(MAKE_DIRECTORY ${root})
  file(CREATE_LINK ${PROJECT_SOURCE_DIR}/src/${ARG_FOLDER} ${root}/${ARG_FOLDER} SYMBOLIC)

  list(TRANSFORM ARG_SOURCES PREPEND ${PROJECT_SOURCE_DIR}/src/${ARG_FOLDER}/)
  list(TRANSFORM ARG_USES PREPEND hv_)
  add_library(hv_${name} STATIC ${ARG_SOURCES})
  target_include_directories(hv_${name} PUBLIC ${root})
  target_link_libraries(hv_${name} PUBLIC ${ARG_USES} fmt::fmt-header-only Threads::Threads)
endfunction()
