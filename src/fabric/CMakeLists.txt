add_library(softhca_fabric STATIC
  local/adapter_tables.cpp local/adopted_calls.cpp local/adopter.cpp local/census.cpp local/coverage.cpp
  local/directory.cpp local/fork_snapshot.cpp local/local_adapter.cpp local/local_fabric.cpp local/local_link.cpp
  local/mailbox.cpp local/own_host.cpp local/peer.cpp local/peers.cpp local/port_facts.cpp local/registry.cpp local/traffic.cpp
  local/holds.cpp local/notices.cpp local/xrc_targets.cpp)
target_compile_definitions(softhca_fabric PRIVATE SOFTHCA_VERSION="${PROJECT_VERSION}")
target_link_libraries(softhca_fabric PUBLIC softhca_device PRIVATE fmt::fmt-header-only)
