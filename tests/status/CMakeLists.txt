add_executable(stop_midway stop_midway.cpp)
target_link_libraries(stop_midway PRIVATE softhca_test_support)
target_compile_options(stop_midway PRIVATE -O0)

add_python_test(status test_status)
