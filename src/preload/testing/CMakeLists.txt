target_sources(softhca_preload PRIVATE calls.cpp)
target_include_directories(softhca_preload PRIVATE ${PROJECT_SOURCE_DIR}/include)

add_library(softhca_testing SHARED stub.c)
add_library(softhca::testing ALIAS softhca_testing)
set_target_properties(softhca_testing PROPERTIES
  OUTPUT_NAME softhca-testing EXPORT_NAME testing SOVERSION 1 LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
target_include_directories(softhca_testing PUBLIC
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:include>)
target_link_libraries(softhca_testing PRIVATE ${CMAKE_DL_LIBS})
install(TARGETS softhca_testing EXPORT softhca LIBRARY DESTINATION lib)
install(DIRECTORY ${PROJECT_SOURCE_DIR}/include/softhca DESTINATION include)
