# The data path crosses files, and is fast only as one piece of code.
if(CMAKE_BUILD_TYPE MATCHES ^Rel)
  set(CMAKE_INTERPROCEDURAL_OPTIMIZATION ON)
endif()
# Merging neighbouring fields into vectors makes loads wait for the narrower stores before them.
add_compile_options(-fno-tree-slp-vectorize)

hostverbs_layer(os SOURCES address.cpp event_fd.cpp event_loop.cpp fd.cpp guarded_copy.cpp
                           in_library.cpp last_thread.cpp mapping.cpp maps.cpp memory_lock.cpp
                           own_descriptors.cpp pages.cpp process.cpp queue_lock.cpp segment.cpp
                           settings.cpp thread.cpp tx_queue.cpp unix_socket.cpp)
hostverbs_layer(shm SOURCES payload_pool.cpp USES os)
hostverbs_layer(queue SOURCES completion_ring.cpp receive_queue.cpp request_store.cpp USES shm)
hostverbs_layer(mr USES os SOURCES
  backing.cpp
  bus_guard.cpp
  exports.cpp
  imports.cpp
  memory_events.cpp
  own_memory.cpp
  regions.cpp
  shareable.cpp
  system_copy.cpp
)
target_link_libraries(hv_mr PUBLIC ${CMAKE_DL_LIBS})
hostverbs_layer(device SOURCES channel.cpp context.cpp cq.cpp cq_poll.cpp device.cpp device_attributes.cpp
                               device_memory.cpp flush.cpp flush_worker.cpp handle.cpp pd.cpp
                               opened_qp.cpp port.cpp qp.cpp
                               qp_attributes.cpp qp_post.cpp request_builder.cpp scatter.cpp
                               srq.cpp stragglers.cpp waiters.cpp window.cpp xrcd.cpp
                       USES queue mr shm)
target_compile_definitions(hv_device PRIVATE HOSTVERBS_VERSION="${PROJECT_VERSION}")
hostverbs_layer(transport SOURCES links.cpp owner.cpp responder.cpp
  local/fast_cache.cpp local/fast_path.cpp local/fast_rdma.cpp
  local/local_link.cpp local/local_path.cpp local/payload_log.cpp local/peer.cpp
  local/ring_client.cpp local/ring_server.cpp
  roce/capture.cpp roce/congestion.cpp roce/crc32.cpp roce/icrc.cpp roce/packet.cpp roce/polling.cpp
  roce/ports.cpp roce/receiver.cpp roce/requester.cpp roce/sequencer.cpp roce/steering.cpp
  roce/target.cpp roce/time_wait.cpp roce/timer_queue.cpp roce/transport.cpp roce/tx_batch.cpp
  roce/udp_socket.cpp roce/wire.cpp USES device)
find_library(ISAL_LIBRARY isal REQUIRED)
target_link_libraries(hv_transport PRIVATE ${ISAL_LIBRARY})
hostverbs_layer(cm SOURCES connection.cpp id.cpp id_connect.cpp manager.cpp message.cpp ports.cpp
                   USES device)
# The command shares the terms: options, rules, names and findings.
hostverbs_layer(check SOURCES calls.cpp chaos.cpp checker.cpp failures.cpp faults.cpp party.cpp
  power.cpp process.cpp qp_rules.cpp reasons.cpp refusals.cpp reporter.cpp sleep_rules.cpp stacks.cpp
  USES device terms)
target_link_libraries(hv_check PRIVATE ${ISAL_LIBRARY})
hostverbs_layer(terms FOLDER check SOURCES fault_plan.cpp finding.cpp names.cpp options.cpp
                                           profiles.cpp USES device)

# Otherwise the flattened data path takes in the whole checker, and the link does not finish.
set_target_properties(hv_check hv_terms PROPERTIES INTERPROCEDURAL_OPTIMIZATION OFF)

add_subdirectory(abi)
add_subdirectory(cli)
