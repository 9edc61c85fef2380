add_library(softhca_fabric STATIC
  local/adapter_tables.cpp local/adopted_calls.cpp local/adopter.cpp local/census.cpp local/coverage.cpp
  local/directory.cpp local/fork_snapshot.cpp local/local_adapter.cpp local/local_fabric.cpp local/local_link.cpp
  local/mailbox.cpp local/own_host.cpp local/peer.cpp local/peers.cpp local/port_facts.cpp local/registry.cpp local/traffic.cpp
  local/holds.cpp local/notices.cpp local/xrc_targets.cpp)
target_compile_definitions(softhca_fabric PRIVATE SOFTHCA_VERSION="${PROJECT_VERSION}")
target_link_libraries(softhca_fabric PUBLIC softhca_device PRIVATE fmt::fmt-header-only)

# Linked in, so that the library goes on needing only the C library.
find_library(DEFLATE_LIBRARY libdeflate.a REQUIRED)
find_library(PCAP_LIBRARY pcap REQUIRED)

# What does no I/O, and so can be tested and fuzzed alone.
add_library(softhca_roce_protocol STATIC
  roce/icrc.cpp roce/mad.cpp roce/packet.cpp roce/requester_engine.cpp roce/responder_engine.cpp)
target_link_libraries(softhca_roce_protocol PUBLIC softhca_device PRIVATE ${DEFLATE_LIBRARY})

add_library(softhca_roce STATIC
  roce/capture.cpp roce/datagrams.cpp roce/groups.cpp roce/lanes.cpp roce/management.cpp roce/marks.cpp roce/netdev.cpp
  roce/receiver.cpp roce/roce_fabric.cpp roce/transmitter.cpp roce/wire.cpp roce/wire_host.cpp roce/wire_link.cpp)
target_link_libraries(softhca_roce PUBLIC softhca_roce_protocol softhca_fabric PRIVATE fmt::fmt-header-only)

add_library(softhca_capture MODULE roce/capture_library.c)
set_target_properties(softhca_capture PROPERTIES OUTPUT_NAME softhca-capture)
target_compile_definitions(softhca_capture PRIVATE _GNU_SOURCE)
target_link_libraries(softhca_capture PRIVATE ${PCAP_LIBRARY})
install(TARGETS softhca_capture LIBRARY DESTINATION ${SOFTHCA_LIBRARY_DIR})
cmake_language(DEFER DIRECTORY ${PROJECT_SOURCE_DIR} CALL add_dependencies softhca softhca_capture)
