include_directories(${CMAKE_CURRENT_SOURCE_DIR} SYSTEM ${VERBS_INCLUDE_DIR})

foreach(room os adapter device fabric preload cli)
  add_subdirectory(${room})
endforeach()
