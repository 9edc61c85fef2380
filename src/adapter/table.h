// An adapter's table of page addresses (PBL or MTT), as an allocator over memory that processes share.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "adapter/profile.h"

namespace softhca::adapter {

enum class Placement : uint8_t {
  kFirstFit,  // the lowest run of free units that is long enough
  kBuddy,     // a power of two units, from the smallest free aligned block, the lowest among equals
};

struct TableShape {
  Placement placement{};
  uint32_t units = 0;  // granules or segments; at most 2^31, and a power of two for kBuddy
  uint32_t entries_per_unit = 1;
  Span reserved;  // units that are never given out
  uint32_t max_allocations = 0;

  [[nodiscard]] uint64_t entries() const { return uint64_t{units} * entries_per_unit; }
  // The entries that a request for so many really takes.
  [[nodiscard]] uint64_t cost(uint64_t wanted) const;
  // How many such requests an empty table has room for, max_allocations aside.
  [[nodiscard]] uint64_t room_for(uint64_t wanted) const;
};

struct TableUse {
  uint64_t entries = 0;
  uint64_t used = 0;  // with the reserved ones
  uint64_t peak = 0;
  uint32_t allocations = 0;
};

// A view of the table: it keeps no state of its own, so each process makes one over its mapping. The caller holds one
// lock across processes around every call but use(). If a process dies inside a call, the next call repairs the table,
// and the interrupted allocation or release has then happened either wholly or not at all.
// Calls take logarithmic time, and touch 40 bytes for each allocation live at the peak, whatever the table's size.
class Table {
 public:
  using Handle = uint32_t;  // never 0
  using Owner = uint64_t;   // never 0

  static size_t bytes_needed(const TableShape& shape);

  // `memory` is bytes_needed() long and aligned to 8. All zeroes is an empty table.
  Table(const TableShape& shape, void* memory);

  // Takes shape.cost(entries). Nothing, if there is no room: the verb gives ENOMEM.
  [[nodiscard]] std::optional<Handle> allocate(uint64_t entries, Owner owner);
  // Does nothing unless `owner` holds `handle`.
  void release(Handle handle, Owner owner);
  // Takes time in proportion to the peak number of allocations.
  void release_all(Owner owner);
  // In entries. It takes as long.
  [[nodiscard]] uint64_t held_by(Owner owner) const;

  [[nodiscard]] uint64_t first_entry(Handle handle) const;
  // The most entries that one allocation could take now.
  [[nodiscard]] uint64_t largest_free();
  // Needs no lock and writes nothing, so it works beside a stopped process.
  [[nodiscard]] TableUse use() const;

 private:
  struct Header;
  struct Extent;
  class Index;

  void repair_if_torn();

  TableShape shape_;
  Header* header_;
  Extent* extents_;
};

}  // namespace softhca::adapter
