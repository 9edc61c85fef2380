# tests/frozen adds its sources to this program, which spares a second reading of GoogleTest's headers.
add_test_program(landing SOURCES scatter_keys.cpp small_sends.cpp words.cpp LIBRARIES softhca_test_support)
target_compile_definitions(landing PRIVATE SOFTHCA_COMMAND="$<TARGET_FILE:softhca>")

foreach(tier 1 2 3)
  add_tier_test(NAME landing.bytes TIER ${tier} PROGRAM landing FILTER AlignedWord.*:SmallSend*)
endforeach()
add_tier_test(NAME landing.keys TIER 2 PROGRAM landing FILTER ScatterKeys.*)

function(add_refusal_test key value reason)
  add_test(NAME landing.refuses.${key} COMMAND softhca run --set ${key}=${value} -- echo it ran)
  set_tests_properties(landing.refuses.${key} PROPERTIES
    PASS_REGULAR_EXPRESSION "${key}.*${reason}" FAIL_REGULAR_EXPRESSION "it ran")
endfunction()
add_refusal_test(inline_scatter_bytes 65 "0 to 64")
add_refusal_test(inline_scatter_qp_types dc "rc, uc, ud")
add_refusal_test(inline_scatter_ordered maybe "true")
