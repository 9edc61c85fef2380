include_directories(${CMAKE_CURRENT_SOURCE_DIR} SYSTEM ${VERBS_INCLUDE_DIR})

set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
# The library is loaded with the program, so its thread-local variables need no call to be found.
add_compile_options(-ftls-model=initial-exec)

foreach(room os adapter device fabric preload cli)
  add_subdirectory(${room})
endforeach()
