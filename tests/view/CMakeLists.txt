# These start ordinary programs, so they need the library as users get it.
if(NOT SOFTHCA_SANITIZE)
  add_python_test(view test_view)
endif()
