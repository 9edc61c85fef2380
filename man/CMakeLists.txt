if(CMAKE_CROSSCOMPILING)
  message(STATUS "No manual page: it is made by running the command")
  return()
endif()

set(page ${PROJECT_BINARY_DIR}/share/man/man1/softhca.1)
add_custom_command(OUTPUT ${page}
  COMMAND ${CMAKE_COMMAND} -DSOFTHCA=$<TARGET_FILE:softhca> -DVERSION=${PROJECT_VERSION} -DPAGE=${page}
    -P ${CMAKE_CURRENT_SOURCE_DIR}/generate.cmake
  DEPENDS softhca generate.cmake softhca.1.in
  VERBATIM)
add_custom_target(manual ALL DEPENDS ${page})
install(FILES ${page} DESTINATION share/man/man1)
