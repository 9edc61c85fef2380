#pragma once

#include <cstddef>
#include <cstdint>

namespace softhca::test {

// Each returns the place of the first such byte, or `size`, which is a multiple of 64.

// That differs, and is not marked in `undefined`.
size_t first_difference(const uint8_t* actual, const uint8_t* expected, const uint8_t* undefined, size_t size);

size_t first_not_zero(const uint8_t* bytes, size_t size);
// That is neither 0 nor as in `pattern`.
size_t first_neither(const uint8_t* bytes, const uint8_t* pattern, size_t size);

}  // namespace softhca::test
