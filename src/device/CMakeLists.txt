add_library(softhca_device STATIC
  announcement.cpp async_events.cpp channel.cpp charge.cpp circuit.cpp context.cpp cq.cpp cq_reader.cpp cq_ring.cpp device.cpp
  doorbells.cpp grh.cpp host.cpp managed.cpp mr.cpp object.cpp process.cpp progress.cpp qp.cpp qp_state.cpp qp_transition.cpp
  receive_queue.cpp receive_ring.cpp requester.cpp responder.cpp scene.cpp send_queue.cpp srq.cpp thread_check.cpp turn.cpp wr_builder.cpp
  dm.cpp multicast.cpp mw.cpp paging.cpp windows.cpp xrc_domain.cpp xrc_entrance.cpp xrc_target.cpp)
target_link_libraries(softhca_device PUBLIC softhca_adapter softhca_os)
