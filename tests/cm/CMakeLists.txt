add_test_program(cm_tests THREADS
  SOURCES addresses.cpp channels.cpp connections.cpp datagrams.cpp nodes.cpp support.cpp
  LIBRARIES softhca_test_support ${RDMACM_LIBRARY})

add_isolated_test(cm_tests cm.default -Iwarp.*:Overrun.*)
add_isolated_test(cm_tests cm.mlx5-roce -Iwarp.*:Overrun.*:*Timewait* --adapter mlx5-roce)
add_isolated_test(cm_tests cm.cxgb3 Iwarp.* --adapter cxgb3)
add_isolated_test(cm_tests cm.mthca Overrun.* --adapter mthca)
add_isolated_test(cm_tests cm.threads Channels.*)
set_tests_properties(cm.threads PROPERTIES LABELS threads)
