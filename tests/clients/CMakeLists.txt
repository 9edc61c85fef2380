add_python_test(clients.pingpong test_clients.Devinfo test_clients.Pingpong)
add_python_test(clients.tiers test_clients.Tiers)
# perftest times the CPU's clock anew for every line that it prints, which is too slow to repeat in every build.
if(NOT SOFTHCA_SANITIZE)
  add_python_test(clients.perftest test_clients.Perftest)
  add_python_test(clients.latency_all_sizes test_clients.LatencyAllSizes)
  add_python_test(clients.bandwidth_all_sizes test_clients.BandwidthAllSizes)
endif()
