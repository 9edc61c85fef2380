#pragma once

#include <cstddef>
#include <cstdint>

namespace softhca::test {

// The first byte that differs and is not marked in `undefined`, or `size`, which is a multiple of 64.
size_t first_difference(const uint8_t* actual, const uint8_t* expected, const uint8_t* undefined, size_t size);

}  // namespace softhca::test
