# Defines hostverbs::hostverbs, which is the command, and hostverbs_add_test().
include(${CMAKE_CURRENT_LIST_DIR}/command-targets.cmake)
include(${CMAKE_CURRENT_LIST_DIR}/AddTest.cmake)
