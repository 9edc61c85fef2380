find_package(CLI11 REQUIRED)
find_package(nlohmann_json REQUIRED)

add_executable(softhca
  main.cpp
  adapters.cpp
  choosing.cpp
  columns.cpp
  doctor.cpp
  env.cpp
  explain.cpp
  inject.cpp
  input.cpp
  journal_file.cpp
  json.cpp
  launch.cpp
  library.cpp
  matrix.cpp
  outputs.cpp
  plan.cpp
  probe.cpp
  probed_device.cpp
  program.cpp
  report.cpp
  run.cpp
  settings.cpp
  status.cpp
  sweep.cpp
  testing_options.cpp
  trials.cpp
)

set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/docs/catalogue.md)
file(READ ${PROJECT_SOURCE_DIR}/docs/catalogue.md catalogue)
configure_file(catalogue.h.in generated/cli/catalogue.h @ONLY)
target_include_directories(softhca PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/generated)

set_source_files_properties(main.cpp PROPERTIES
  COMPILE_DEFINITIONS SOFTHCA_VERSION="${PROJECT_VERSION}"
  # Parsing takes microseconds at any level, and optimising CLI11 takes most of a minute.
  COMPILE_OPTIONS -O0)
set_source_files_properties(library.cpp PROPERTIES COMPILE_DEFINITIONS SOFTHCA_LIBRARY_DIR="${SOFTHCA_LIBRARY_DIR}")
target_link_libraries(softhca PRIVATE softhca_roce softhca_fault_rules CLI11::CLI11 fmt::fmt-header-only)
target_link_libraries(softhca PRIVATE softhca_adapter_tools nlohmann_json::nlohmann_json ${CMAKE_DL_LIBS})
target_link_options(softhca PRIVATE LINKER:--gc-sections)
