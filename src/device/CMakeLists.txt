add_library(softhca_device STATIC
  announcement.cpp async_events.cpp carried_bytes.cpp channel.cpp charge.cpp circuit.cpp context.cpp cq.cpp cq_events.cpp cq_reader.cpp
  cq_ring.cpp device.cpp dm.cpp doorbells.cpp grh.cpp host.cpp managed.cpp mr.cpp multicast.cpp mw.cpp object.cpp
  landing.cpp page_change.cpp paging.cpp patience.cpp pins.cpp
  process.cpp progress.cpp qp.cpp qp_state.cpp qp_transition.cpp receive_pool.cpp receive_queue.cpp
  receive_ring.cpp requester.cpp requester_backlog.cpp requester_observed.cpp responder.cpp scene.cpp send_queue.cpp
  srq.cpp thread_check.cpp turn.cpp windows.cpp wr_builder.cpp xrc_domain.cpp xrc_entrance.cpp xrc_target.cpp)
target_link_libraries(softhca_device PUBLIC softhca_adapter softhca_os)
