find_library(SECCOMP_LIBRARY seccomp REQUIRED)

add_library(softhca_test_filter STATIC filter.cpp)
target_include_directories(softhca_test_filter PUBLIC ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(softhca_test_filter PRIVATE ${SECCOMP_LIBRARY})

add_executable(refuse refuse.cpp)
target_link_libraries(refuse PRIVATE softhca_test_filter)

# It links the stock libibverbs and nothing of softhca, so programs built on it run on any adapter. It supplies main().
add_library(softhca_test_support STATIC
  control.cpp endpoint.cpp main.cpp memory.cpp peer.cpp process.cpp queue_pair.cpp transfer.cpp verbs.cpp wait.cpp)
target_link_libraries(softhca_test_support PUBLIC softhca_test_filter GTest::gtest Threads::Threads ${VERBS_LIBRARY})
# Filling and comparing patterns is most of what the tests do.
set_source_files_properties(memory.cpp PROPERTIES COMPILE_OPTIONS "-O2;-fno-sanitize=all")
