# They link the system's libraries, as any user's program does, and keep their debug information.
add_compile_options(-g -O0)
add_library(mistakes_pair STATIC pair.c)
target_include_directories(mistakes_pair PUBLIC .)
target_link_libraries(mistakes_pair PUBLIC hostverbs::verbs)

file(GLOB mistakes CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} *.c)
list(REMOVE_ITEM mistakes pair.c)
list(TRANSFORM mistakes REPLACE "\\.c$" "")
foreach(name IN LISTS mistakes)
  add_executable(${name} ${name}.c)
  target_link_libraries(${name} PRIVATE mistakes_pair)
endforeach()
