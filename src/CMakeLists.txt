# The data path crosses files, and is fast only as one piece of code.
if(HOSTVERBS_LTO)
  set(CMAKE_INTERPROCEDURAL_OPTIMIZATION ON)
endif()
# Merging neighbouring fields into vectors makes loads wait for the narrower stores before them.
add_compile_options(-fno-tree-slp-vectorize)

find_library(ISAL_LIBRARY isal REQUIRED)

hostverbs_layer(os)
# Otherwise each program that links the layer would optimize {fmt} again.
set_source_files_properties(os/format.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON
                                                     COMPILE_OPTIONS -fno-lto)
hostverbs_layer(base USES os)
hostverbs_layer(fabric EXCEPT "^(cluster|sysfs)/" USES base)
hostverbs_layer(queue USES base)
hostverbs_layer(mr USES base)
target_link_libraries(hv_mr PUBLIC ${CMAKE_DL_LIBS})
hostverbs_layer(shm USES queue mr fabric)
hostverbs_layer(rules FOLDER transport/rules USES shm)
hostverbs_layer(verbs USES rules)
target_compile_definitions(hv_verbs PRIVATE HOSTVERBS_VERSION="${PROJECT_VERSION}")
hostverbs_layer(transport EXCEPT ^rules/ USES verbs)
target_link_libraries(hv_transport PRIVATE ${ISAL_LIBRARY})
hostverbs_layer(cm USES verbs)
hostverbs_layer(sysfs FOLDER fabric/sysfs USES verbs)
# The command shares the checker's terms: options, rules, names and findings.
set(terms fault_plan.cpp finding.cpp names.cpp options.cpp profiles.cpp)
hostverbs_layer(terms FOLDER check SOURCES ${terms} USES verbs)
list(JOIN terms | terms)
hostverbs_layer(check EXCEPT "^(${terms})$" USES terms)
target_link_libraries(hv_check PRIVATE ${ISAL_LIBRARY})

# Only the command and its helper link these two, never the preloaded library.
hostverbs_layer(cluster FOLDER fabric/cluster SOURCES directory.cpp USES os)
hostverbs_layer(cluster_setup FOLDER fabric/cluster EXCEPT ^directory USES cluster)
find_path(NL_INCLUDE_DIR netlink/route/link.h PATH_SUFFIXES libnl3 REQUIRED)
find_library(NL_LIBRARY nl-3 REQUIRED)
find_library(NL_ROUTE_LIBRARY nl-route-3 REQUIRED)
target_include_directories(hv_cluster_setup SYSTEM PRIVATE ${NL_INCLUDE_DIR})
target_link_libraries(hv_cluster_setup PRIVATE ${NL_ROUTE_LIBRARY} ${NL_LIBRARY})

# Otherwise the flattened data path takes in the whole checker, and the link does not finish.
set_target_properties(hv_check hv_terms hv_sysfs PROPERTIES INTERPROCEDURAL_OPTIMIZATION OFF)
# No request passes through these two, so their compile time matters more than their speed.
target_compile_options(hv_terms PRIVATE $<$<CONFIG:Release>:-O1>)
target_compile_options(hv_sysfs PRIVATE $<$<CONFIG:Release>:-O1>)

add_subdirectory(abi)
add_subdirectory(cli)
