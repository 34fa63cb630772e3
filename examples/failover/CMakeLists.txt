add_executable(failover failover.cpp)
target_link_libraries(failover PRIVATE hostverbs::verbs Threads::Threads)
