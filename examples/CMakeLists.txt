foreach(name hello messages durable_log)
  add_executable(${name} ${name}.cpp)
  target_link_libraries(${name} PRIVATE hostverbs::rpma)
endforeach()

add_subdirectory(failover)
add_subdirectory(mistakes)
