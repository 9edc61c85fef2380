add_library(softhca_fabric STATIC
  local/adapter_tables.cpp local/adopted_calls.cpp local/adopter.cpp local/census.cpp local/coverage.cpp
  local/directory.cpp local/fork_snapshot.cpp local/local_adapter.cpp local/local_fabric.cpp local/local_link.cpp
  local/mailbox.cpp local/own_host.cpp local/peer.cpp local/peers.cpp local/port_facts.cpp local/registry.cpp local/traffic.cpp
  local/holds.cpp local/notices.cpp local/reclaim.cpp local/xrc_targets.cpp)
target_compile_definitions(softhca_fabric PRIVATE SOFTHCA_VERSION="${PROJECT_VERSION}")
target_link_libraries(softhca_fabric PUBLIC softhca_device PRIVATE fmt::fmt-header-only)

# What does no I/O, and so can be tested and fuzzed alone.
add_library(softhca_roce_protocol STATIC
  roce/icrc.cpp roce/mad.cpp roce/packet.cpp roce/requester_engine.cpp roce/responder_engine.cpp)
target_link_libraries(softhca_roce_protocol PUBLIC softhca_device)

add_library(softhca_roce STATIC
  roce/capture.cpp roce/datagrams.cpp roce/groups.cpp roce/lane_keys.cpp roce/lanes.cpp roce/management.cpp roce/marks.cpp
  roce/netdev.cpp roce/receiver.cpp roce/roce_fabric.cpp roce/transmitter.cpp roce/wire.cpp roce/wire_host.cpp
  roce/wire_link.cpp)
target_link_libraries(softhca_roce PUBLIC softhca_roce_protocol softhca_fabric PRIVATE fmt::fmt-header-only)

find_library(ISAL_LIBRARY isal REQUIRED)
find_library(PCAP_LIBRARY pcap REQUIRED)
add_module(crc roce/crc_library.c ${ISAL_LIBRARY})
add_module(capture roce/capture_library.c ${PCAP_LIBRARY})
target_compile_definitions(softhca_capture PRIVATE _GNU_SOURCE)
