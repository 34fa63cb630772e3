# hostverbs::verbs is the system's libibverbs and librdmacm. It stays undefined without them.
find_path(VERBS_INCLUDE_DIR infiniband/verbs.h)
find_library(VERBS_LIBRARY ibverbs)
find_library(RDMACM_LIBRARY rdmacm)

if(VERBS_INCLUDE_DIR AND VERBS_LIBRARY AND RDMACM_LIBRARY AND NOT TARGET hostverbs::verbs)
  add_library(hostverbs::verbs INTERFACE IMPORTED)
  target_include_directories(hostverbs::verbs INTERFACE ${VERBS_INCLUDE_DIR})
  target_link_libraries(hostverbs::verbs INTERFACE ${RDMACM_LIBRARY} ${VERBS_LIBRARY})
endif()
