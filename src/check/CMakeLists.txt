add_library(softhca_check STATIC
  budgets.cpp checker.cpp lives.cpp reporter.cpp requests.cpp sleepers.cpp sources.cpp unmapping.cpp word_failures.cpp
  word_hearsay.cpp word_keys.cpp word_objects.cpp word_posts.cpp word_refusals.cpp wording.cpp)
target_link_libraries(softhca_check PUBLIC softhca_device softhca_report)

add_library(softhca_unmaps MODULE unmaps_library.c)
set_target_properties(softhca_unmaps PROPERTIES OUTPUT_NAME softhca-unmaps)
# It runs inside allocators, and before a sanitizer has started.
target_compile_options(softhca_unmaps PRIVATE -O2 -fno-sanitize=all)
target_link_options(softhca_unmaps PRIVATE -fno-sanitize=all LINKER:-z,now)
target_link_libraries(softhca_unmaps PRIVATE ${CMAKE_DL_LIBS})
install(TARGETS softhca_unmaps LIBRARY DESTINATION ${SOFTHCA_LIBRARY_DIR})
cmake_language(DEFER DIRECTORY ${PROJECT_SOURCE_DIR} CALL add_dependencies softhca softhca_unmaps)
