add_test_program(conformance THREADS
  SOURCES async_events.cpp atomics.cpp channels.cpp completion_queues.cpp datagrams.cpp device.cpp domains.cpp errors.cpp
    memory_kinds.cpp posting.cpp queue_pairs.cpp regions.cpp retries.cpp shared_receive_queues.cpp states.cpp
    buffers.cpp device_memory.cpp multicast.cpp paging.cpp windows.cpp xrc.cpp
    threads.cpp tier.cpp transfers.cpp unsupported.cpp
  LIBRARIES softhca_test_support)

# ThreadSanitizer keeps a thread of its own, so under it `--adopt auto` adopts nothing.
set(adopt_with_threads auto)
if(SOFTHCA_SANITIZE MATCHES thread)
  set(adopt_with_threads always)
endif()

foreach(tier 1 2 3)
  add_tier_test(NAME conformance.transfers TIER ${tier} PROGRAM conformance FILTER *Transfers.*:Tier.*)
  # Under the sanitizers each case takes long to start, and the tiers differ only in how they move bytes.
  set(verbs -*Transfers.*:Threads*)
  if(SOFTHCA_SANITIZE AND NOT tier EQUAL 2)
    set(verbs *Memory*:Atomics.*:Registration.*:Tier.*)
  endif()
  add_tier_test(NAME conformance.verbs TIER ${tier} PROGRAM conformance FILTER ${verbs})
  add_tier_test(NAME conformance.threads TIER ${tier} PROGRAM conformance FILTER Threads*:Tier.*
    ADOPT ${adopt_with_threads} LABELS threads)
endforeach()
