add_test_program(cm_tests THREADS
  SOURCES addresses.cpp channels.cpp connections.cpp datagrams.cpp nodes.cpp support.cpp
  LIBRARIES softhca_test_support ${RDMACM_LIBRARY})

# add_cm_test(name filter RUN_OPTION...)
function(add_cm_test name filter)
  add_test(NAME cm.${name} COMMAND softhca run --isolated ${ARGN} --
    $<TARGET_FILE:cm_tests> --gtest_brief=1 --gtest_filter=${filter})
  set_tests_properties(cm.${name} PROPERTIES FAIL_REGULAR_EXPRESSION "\\[  SKIPPED \\];\\[  PASSED  \\] 0 tests")
endfunction()

add_cm_test(default -Iwarp.*:Overrun.*)
add_cm_test(mlx5-roce -Iwarp.*:Overrun.*:*Timewait* --adapter mlx5-roce)
add_cm_test(cxgb3 Iwarp.* --adapter cxgb3)
add_cm_test(mthca Overrun.* --adapter mthca)
add_cm_test(threads Channels.*)
set_tests_properties(cm.threads PROPERTIES LABELS threads)
