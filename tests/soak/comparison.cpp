#include "soak/comparison.h"

namespace softhca::test {
namespace {

// Not memcmp, which ThreadSanitizer watches: the adapter may be writing the bytes that are undefined.
template <typename Wrongness>
size_t first_wrong(size_t size, Wrongness wrongness) {
  constexpr size_t kBlock = 64;
  for (size_t block = 0; block < size; block += kBlock) {
    uint8_t any = 0;
    for (size_t i = 0; i < kBlock; ++i) any |= wrongness(block + i);
    for (size_t i = 0; any != 0 && i < kBlock; ++i) {
      if (wrongness(block + i) != 0) return block + i;
    }
  }
  return size;
}

}  // namespace

size_t first_difference(const uint8_t* actual, const uint8_t* expected, const uint8_t* undefined, size_t size) {
  return first_wrong(size, [=](size_t at) -> uint8_t { return (actual[at] ^ expected[at]) & ~undefined[at]; });
}

size_t first_not_zero(const uint8_t* bytes, size_t size) {
  return first_wrong(size, [=](size_t at) { return bytes[at]; });
}

size_t first_neither(const uint8_t* bytes, const uint8_t* pattern, size_t size) {
  return first_wrong(size,
                     [=](size_t at) -> uint8_t { return (bytes[at] ^ pattern[at]) & (bytes[at] == 0 ? 0 : 0xff); });
}

}  // namespace softhca::test
