hostverbs_layer(os SOURCES address.cpp event_loop.cpp fd.cpp mapping.cpp maps.cpp segment.cpp
                           settings.cpp thread.cpp unix_socket.cpp)
hostverbs_layer(queue SOURCES completion_ring.cpp receive_queue.cpp send_queue.cpp USES os)
hostverbs_layer(memory SOURCES arena.cpp coverage.cpp invisible.cpp page_mover.cpp reach.cpp
                               regions.cpp USES os)

add_subdirectory(cli)
