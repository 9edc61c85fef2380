include_directories(${CMAKE_CURRENT_SOURCE_DIR} SYSTEM ${VERBS_INCLUDE_DIR})

set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
# The library is loaded with the program, so its thread-local variables need no call to be found.
add_compile_options(-ftls-model=initial-exec)

# One translation unit for each target compiles several times faster, and lets the data path be inlined across files.
option(SOFTHCA_UNITY "Compile each library and program as one translation unit" ON)
set(CMAKE_UNITY_BUILD ${SOFTHCA_UNITY})
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)

foreach(room os adapter report device fabric cm check fault trace preload cli)
  add_subdirectory(${room})
endforeach()
