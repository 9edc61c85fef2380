find_path(TOMLPLUSPLUS_INCLUDE_DIR toml++/toml.h REQUIRED)
find_path(XXHASH_INCLUDE_DIR xxhash.h REQUIRED)

set(builtin_entries "")
foreach(name default mthca mthca-tavor mlx4 mlx5 mlx5-roce cxgb3 rxe strict)
  set(file ${PROJECT_SOURCE_DIR}/adapters/${name}.toml)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${file})
  file(READ ${file} toml)
  string(APPEND builtin_entries "{\"${name}\", R\"toml(${toml})toml\"},\n")
endforeach()
configure_file(builtin.cpp.in builtin.cpp @ONLY)

add_library(softhca_adapter STATIC
  ${CMAKE_CURRENT_BINARY_DIR}/builtin.cpp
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
