#pragma once

// A site's memory as a kernel and an adapter see it: addresses lead to frames, and a region keeps the frames that it
// was registered with.

#include <memory>
#include <vector>

#include "soak/board.h"

namespace softhca::test {

struct Bytes {
  Bytes() = default;
  explicit Bytes(std::vector<uint8_t> known) : values(std::move(known)), undefined(values.size()) {}

  static Bytes unknown(size_t length);
  Bytes part(size_t from, size_t length) const;
  void append(const Bytes& more);
  bool is_defined() const;

  std::vector<uint8_t> values;
  std::vector<uint8_t> undefined;  // 0xff where the standard allows any value.
};

class MemoryModel {
 public:
  struct Pin {
    uint32_t first_page = 0;
    std::vector<uint32_t> frames;
    bool was_protected = false;
  };

  // All zeroes.
  void open(Shadow& shadow, size_t size);
  void change(const PageChange& change);

  // Takes the frames that the span's addresses lead to now.
  std::shared_ptr<Pin> pin(const Span& span);
  bool is_in_place(const Pin& pin, const Span& span) const;
  bool is_undisturbed(const Pin& pin) const;

  // As the adapter does.
  Bytes read(const Pin& pin, const Span& span) const;
  void write(const Pin& pin, const Span& span, const Bytes& bytes);

  // As the CPU does. A store leaves out the pages that forbid it.
  bool permits(const Span& span, int protection) const;
  Bytes load(const Span& span) const;
  void store(const Span& span, const Bytes& bytes);

 private:
  Pin frames_at(const Span& span) const;
  void map_afresh(uint32_t first_page, uint32_t count);
  void protect(uint32_t first_page, uint32_t count, int protection);

  Shadow* shadow_ = nullptr;
  std::vector<std::weak_ptr<Pin>> pins_;
};

}  // namespace softhca::test
