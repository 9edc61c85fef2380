find_path(VALGRIND_INCLUDE_DIR valgrind/memcheck.h REQUIRED)

add_library(softhca_os STATIC
  arena.cpp datagram_socket.cpp error.cpp file.cpp memory_check.cpp memory_map.cpp own_memory.cpp page_mover.cpp
  page_settings.cpp pages.cpp pinned.cpp segment.cpp sync.cpp thread.cpp token_pipe.cpp
  wakeup_pipe.cpp)
target_include_directories(softhca_os PUBLIC ${PROJECT_SOURCE_DIR}/src)
target_include_directories(softhca_os SYSTEM PUBLIC ${VALGRIND_INCLUDE_DIR})
target_link_libraries(softhca_os PUBLIC Threads::Threads)
