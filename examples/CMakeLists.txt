foreach(name rounding held_back ceiling full_queue doorbells)
  add_executable(example_${name} ${name}.c)
  target_link_libraries(example_${name} PRIVATE Threads::Threads ${VERBS_LIBRARY})
  set_target_properties(example_${name} PROPERTIES
    OUTPUT_NAME ${name} RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/examples)
endforeach()

# tutorial/CMakeLists.txt is a user's project, and needs an installed softhca.
foreach(name server client)
  add_executable(tutorial_${name} tutorial/${name}.c)
  target_link_libraries(tutorial_${name} PRIVATE ${RDMACM_LIBRARY} ${VERBS_LIBRARY})
  set_target_properties(tutorial_${name} PROPERTIES
    OUTPUT_NAME ${name} RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/examples/tutorial)
endforeach()
