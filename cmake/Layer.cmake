# hostverbs_layer(NAME [FOLDER ...] [SOURCES ...] [EXCEPT ...] USES ...) makes the static library
# hv_NAME from src/FOLDER, or from src/NAME. Without SOURCES it takes every .cpp file below that
# folder, apart from those that match the regular expression EXCEPT.
#
# Each layer has an include root that holds only a link to its own folder. Including a header of a
# layer that USES does not reach is therefore a compile error.
function(hostverbs_layer name)
  cmake_parse_arguments(ARG "" "FOLDER;EXCEPT" "SOURCES;USES" ${ARGN})
  if(NOT ARG_FOLDER)
    set(ARG_FOLDER ${name})
  endif()
  set(folder ${PROJECT_SOURCE_DIR}/src/${ARG_FOLDER})
  set(root ${PROJECT_BINARY_DIR}/layers/${name})
  get_filename_component(parent ${root}/${ARG_FOLDER} DIRECTORY)
  file(MAKE_DIRECTORY ${parent})
  file(CREATE_LINK ${folder} ${root}/${ARG_FOLDER} SYMBOLIC)

  if(NOT ARG_SOURCES)
    file(GLOB_RECURSE ARG_SOURCES RELATIVE ${folder} CONFIGURE_DEPENDS ${folder}/*.cpp)
  endif()
  if(ARG_EXCEPT)
    list(FILTER ARG_SOURCES EXCLUDE REGEX ${ARG_EXCEPT})
  endif()
  list(TRANSFORM ARG_SOURCES PREPEND ${folder}/)
  list(TRANSFORM ARG_USES PREPEND hv_)
  add_library(hv_${name} STATIC ${ARG_SOURCES})
  target_include_directories(hv_${name} PUBLIC ${root})
  target_link_libraries(hv_${name} PUBLIC ${ARG_USES} fmt::fmt-header-only Threads::Threads)
endfunction()
