#pragma once

// What Linux says about this process.

#include <cstddef>
#include <cstdint>
#include <set>
#include <span>
#include <string_view>

namespace softhca::test {

// The memory tier that this run is meant to use, from SOFTHCA_TEST_TIER; 0 if that is not set.
int intended_tier();
// Whether softhca has moved the page at this address into shared memory.
bool is_adopted(const void* address);
bool has_mapping(std::string_view name);

size_t resident_pages(std::span<uint8_t> pages);
size_t thread_count();
std::set<int> open_descriptors();
// Whether the thread is blocked in the kernel, in a wait that a signal can interrupt.
bool is_asleep(int thread_id);

}  // namespace softhca::test
