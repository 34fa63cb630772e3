# Defines hostverbs::rpma, for <hostverbs/rpma.hpp>, and hostverbs::librpma, for <librpma.h>.
include(${CMAKE_CURRENT_LIST_DIR}/Verbs.cmake)

if(TARGET hostverbs::verbs)
  include(${CMAKE_CURRENT_LIST_DIR}/hostverbs-targets.cmake)
else()
  set(hostverbs_FOUND FALSE)
  set(hostverbs_NOT_FOUND_MESSAGE "It needs the development files of libibverbs and librdmacm.")
endif()
