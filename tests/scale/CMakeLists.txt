# The sanitizers need address space and mappings of their own, which these tests take away.
if(SOFTHCA_SANITIZE)
  return()
endif()

add_python_test(scale.jobs test_jobs)
add_python_test(scale.bench test_bench)
