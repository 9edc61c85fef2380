// Moving bytes within this address space.
#pragma once

#include <atomic>
#include <cstring>

#include "device/host.h"

namespace softhca::device {

// How many of `length` bytes that end at `end` lie in their final aligned word.
constexpr size_t final_word_bytes(uintptr_t end, size_t length) { return std::min((end - 1) % 8 + 1, length); }

// For bytes that are usually too few to be worth a call.
inline void copy_few(std::byte* to, const std::byte* from, size_t length) {
  constexpr size_t kWord = sizeof(uint64_t);
  if (length - kWord > kWord) return void(std::memcpy(to, from, length));
  std::memcpy(to, from, kWord);
  std::memcpy(to + length - kWord, from + length - kWord, kWord);
}

// Programs poll on a message's last byte, and memmove stores in any order.
inline void copy_bytes(uintptr_t to, uintptr_t from, size_t length, bool ends_message) {
  const size_t tail = ends_message ? final_word_bytes(to + length, length) : 0;
  const size_t body = length - tail;
  std::array<uint8_t, 8> bytes;  // NOLINT(cppcoreguidelines-pro-type-member-init): only `tail` of them are used
  uint64_t word = 0;
  // Read first, since a loopback's two ranges may overlap.
  if (tail == 8) {
    std::memcpy(&word, os::pointer_to(from + body), 8);
  } else {
    for (size_t i = 0; i < tail; ++i) bytes[i] = *os::pointer_to<uint8_t>(from + body + i);
  }
  if (body != 0) std::memmove(os::pointer_to(to), os::pointer_to(from), body);
  // Release: whoever sees the last byte sees all before it.
  if (tail == 8) {
    std::atomic_ref(*os::pointer_to<uint64_t>(to + body)).store(word, std::memory_order_release);
  } else {
    for (size_t i = 0; i < tail; ++i) {
      std::atomic_ref(*os::pointer_to<uint8_t>(to + body + i)).store(bytes[i], std::memory_order_release);
    }
  }
}

// Between `spans` and as many bytes at `address`.
inline void copy_spans(Direction direction, uintptr_t address, Spans spans, bool ends_message) {
  spans.for_each([&](uintptr_t span, size_t length, bool is_final) {
    const bool inward = direction == Direction::kIntoHost;
    copy_bytes(inward ? address : span, inward ? span : address, length, ends_message && is_final);
    address += length;
  });
}

// Returns the word's original value.
inline uint64_t apply_atomic(uintptr_t address, const Operation& atomic) {
  const std::atomic_ref word(*os::pointer_to<uint64_t>(address));
  if (atomic.opcode == IBV_WR_ATOMIC_FETCH_AND_ADD) return word.fetch_add(atomic.compare_add);
  uint64_t original = atomic.compare_add;
  word.compare_exchange_strong(original, atomic.swap);
  return original;
}

}  // namespace softhca::device
