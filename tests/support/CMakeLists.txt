find_library(SECCOMP_LIBRARY seccomp REQUIRED)

add_library(softhca_test_filter STATIC filter.cpp)
target_include_directories(softhca_test_filter PUBLIC ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(softhca_test_filter PRIVATE ${SECCOMP_LIBRARY})

add_executable(refuse refuse.cpp)
target_link_libraries(refuse PRIVATE softhca_test_filter)
