#include "soak/comparison.h"

namespace softhca::test {

// Not memcmp, which ThreadSanitizer watches: the adapter may be writing the bytes that are undefined.
size_t first_difference(const uint8_t* actual, const uint8_t* expected, const uint8_t* undefined, size_t size) {
  constexpr size_t kBlock = 64;
  const auto differs = [&](size_t at) { return static_cast<uint8_t>((actual[at] ^ expected[at]) & ~undefined[at]); };
  for (size_t block = 0; block < size; block += kBlock) {
    uint8_t any = 0;
    for (size_t i = 0; i < kBlock; ++i) any |= differs(block + i);
    for (size_t i = 0; any != 0 && i < kBlock; ++i) {
      if (differs(block + i) != 0) return block + i;
    }
  }
  return size;
}

}  // namespace softhca::test
