#pragma once

#include <fcntl.h>

#include <array>
#include <cstdint>
#include <cstring>

#include "soak/plans.h"
#include "support/descriptor.h"

namespace softhca::test {

constexpr size_t kLargestMemory = 4 * kMiB;
constexpr size_t kLargestPoll = 64;

// What a site's memory should hold.
struct Shadow {
  std::array<uint8_t, kLargestMemory> bytes;
  std::array<uint8_t, kLargestMemory> undefined;  // 0xff where the standard allows any value.

  void define(const Span& span, const uint8_t* values) {
    if (span.length == 0) return;
    std::memcpy(&bytes[span.offset], values, span.length);
    std::memset(&undefined[span.offset], 0, span.length);
  }
  void undefine(const Span& span) { std::memset(&undefined[span.offset], 0xff, span.length); }
};

// A file that a program and its sites all map, for what is too large to pass in a task. None of it is registered.
struct Board {
  std::array<Shadow, kSites> shadows;
  Chain chain;
  std::array<ibv_wc, kLargestPoll> completions;
};

class MappedBoard {
 public:
  using Name = std::array<char, 256>;

  explicit MappedBoard(const Name& name) {
    const Descriptor file(open(name.data(), O_RDWR | O_CLOEXEC), "opening the board");
    must(ftruncate(file.get(), sizeof(Board)), "ftruncate");
    pages_ = Pages(sizeof(Board), MAP_SHARED, file.get());
  }

  Board& get() const { return *reinterpret_cast<Board*>(pages_.data()); }

 private:
  Pages pages_;
};

}  // namespace softhca::test
