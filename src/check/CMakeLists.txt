add_library(softhca_check STATIC
  budgets.cpp checker.cpp lives.cpp reporter.cpp requests.cpp sleepers.cpp sources.cpp unmapping.cpp word_failures.cpp
  word_hearsay.cpp word_keys.cpp word_objects.cpp word_posts.cpp word_refusals.cpp wording.cpp)
target_link_libraries(softhca_check PUBLIC softhca_device softhca_report)
