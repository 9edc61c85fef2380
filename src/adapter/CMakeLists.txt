find_path(TOMLPLUSPLUS_INCLUDE_DIR toml++/toml.h REQUIRED)
find_path(XXHASH_INCLUDE_DIR xxhash.h REQUIRED)

set(BUILTIN_SOURCE ${CMAKE_CURRENT_BINARY_DIR}/builtin.cpp)
include(builtin.cmake)

add_library(softhca_adapter STATIC
  ${BUILTIN_SOURCE}
  consistency.cpp
  doorbell.cpp
  draft.cpp
  identity.cpp
  keys.cpp
  netdev.cpp
  registration.cpp
  selection.cpp
  settings.cpp
  size_cq.cpp
  size_qp.cpp
  table.cpp
  text.cpp
  units.cpp
  values.cpp)
target_include_directories(softhca_adapter PUBLIC ${PROJECT_SOURCE_DIR}/src)
target_include_directories(softhca_adapter SYSTEM PRIVATE ${TOMLPLUSPLUS_INCLUDE_DIR} ${XXHASH_INCLUDE_DIR})
target_link_libraries(softhca_adapter PRIVATE fmt::fmt-header-only)

# What only the command needs.
add_library(softhca_adapter_tools STATIC
  devinfo.cpp
  fit.cpp
  likeness.cpp
  plan_doorbells.cpp
  plan_memory.cpp
  plan_queues.cpp
  survey.cpp)
target_link_libraries(softhca_adapter_tools PUBLIC softhca_adapter PRIVATE fmt::fmt-header-only)
