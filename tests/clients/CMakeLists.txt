add_python_test(clients.pingpong test_clients.Devinfo test_clients.Pingpong)
add_python_test(clients.tiers test_clients.Tiers)
# perftest times the CPU's clock anew for every line that it prints, which is too slow to repeat in every build.
if(NOT SOFTHCA_SANITIZE)
  add_python_test(clients.perftest test_clients.Perftest)
  add_python_test(clients.checked test_clients.Pingpong test_clients.Perftest RUN_OPTIONS --check)
  add_python_test(clients.awkward test_clients.Pingpong RUN_OPTIONS --awkward)
  add_python_test(clients.lossy test_clients.Pingpong -k ibv_rc -k ibv_srq
    RUN_OPTIONS "--fault drop,rate=0.01 --time-scale 0.1")
  add_python_test(clients.write_all_sizes test_clients.BandwidthAllSizes.test_ib_write_bw_a)
  add_python_test(long.latency_all_sizes test_clients.LatencyAllSizes)
  add_python_test(long.bandwidth_all_sizes test_clients.BandwidthAllSizes)
endif()
