// The truth is an array of extents, each made live or dead by one store to its owner. Everything else is an index that
// can be made again from it: a treap ordered by position, in which each node sums up the gaps inside its subtree.
// A buddy allocator's free blocks are exactly the largest aligned blocks of those gaps, so one index serves both rules.
#include "adapter/table.h"

#include <algorithm>
#include <atomic>
#include <bit>

#include "adapter/arithmetic.h"

namespace softhca::adapter {
namespace {

constexpr Table::Handle kNone = 0;
constexpr Table::Handle kReserved = 1;
constexpr Table::Handle kFirstHandle = 2;

// A process can die between any two instructions, so the compiler must keep stores on their own side of this.
void order_stores() { std::atomic_signal_fence(std::memory_order_seq_cst); }

// The largest aligned block that starts at `from` and ends by `to`.
uint32_t block_at(uint32_t from, uint32_t to) {
  const uint32_t fits = std::bit_floor(to - from);
  return from == 0 ? fits : std::min(fits, 1U << std::countr_zero(from));
}

uint32_t priority(Table::Handle handle) {
  uint64_t mixed = handle * 0x9e37'79b9'7f4a'7c15;
  mixed ^= mixed >> 32;
  return static_cast<uint32_t>(mixed * 0x9e37'79b9'7f4a'7c15 >> 32);
}

}  // namespace

// What the free units of a range offer.
struct Room {
  uint32_t longest = 0;
  uint32_t blocks = 0;  // the sizes of its buddy blocks, or-ed

  static Room of_gap(uint32_t from, uint32_t to) {
    if (from >= to) return {};
    // Blocks grow up to the best-aligned point of the gap and shrink after it, as the bits of the two distances.
    const uint32_t peak = to & ~(std::bit_floor(from ^ to) - 1);
    return {to - from, (peak - from) | (to - peak)};
  }

  Room operator+(Room other) const { return {std::max(longest, other.longest), blocks | other.blocks}; }
  [[nodiscard]] bool offers(Room wanted) const {
    return longest >= wanted.longest && (blocks & wanted.blocks) == wanted.blocks;
  }
};

struct Table::Header {
  bool whole;  // false while the index may disagree with the extents, as it does in fresh memory
  Handle root;
  Handle first_dead;   // dead extents are chained through `left`
  uint32_t ever_used;  // handles given out so far, from kFirstHandle
  // Atomic because use() reads them without the lock. Units leave out the reserved ones.
  std::atomic<uint32_t> allocations;
  std::atomic<uint32_t> units;
  std::atomic<uint32_t> peak_units;
  uint32_t padding;
};

struct Table::Extent {
  Owner owner;  // 0 if dead
  uint32_t from;
  uint32_t to;
  Handle left;
  Handle right;
  uint32_t subtree_from;
  uint32_t subtree_to;
  Room inside;  // between subtree_from and subtree_to
};

class Table::Index {
 public:
  explicit Index(const Table& table)
      : shape_(table.shape_), header_(*table.header_), extents_(table.extents_), end_(end_of(table)) {}

  static Handle end_of(const Table& table) {
    return kFirstHandle + std::min(table.header_->ever_used, table.shape_.max_allocations);
  }

  [[nodiscard]] Room room() const { return room_of(header_.root, 0, shape_.units); }

  // Where the lowest gap that offers `wanted` has it. The table must offer it.
  [[nodiscard]] uint32_t find(Room wanted) const {
    uint32_t from = 0;
    uint32_t to = shape_.units;
    for (Handle handle = header_.root; valid(handle);) {
      const Extent& node = extents_[handle];
      if (room_of(node.left, from, node.from).offers(wanted)) {
        to = node.from;
        handle = node.left;
      } else {
        from = node.to;
        handle = node.right;
      }
    }
    while (wanted.blocks != 0 && from < to && block_at(from, to) != wanted.blocks) from += block_at(from, to);
    return from;
  }

  void insert(Handle handle) {
    extents_[handle].left = extents_[handle].right = kNone;
    const Halves halves = split(header_.root, extents_[handle].from);
    header_.root = join(join(halves.below, summed(handle)), halves.above);
    if (handle == kReserved) return;
    header_.allocations += 1;
    header_.units += extents_[handle].to - extents_[handle].from;
    header_.peak_units = std::max(header_.peak_units.load(), header_.units.load());
  }

  void erase(Handle handle) {
    const Halves halves = split(header_.root, extents_[handle].from);
    header_.root = join(halves.below, split(halves.above, extents_[handle].to).above);
    header_.allocations -= 1;
    header_.units -= extents_[handle].to - extents_[handle].from;
    bury(handle);
  }

  void rebuild() {
    header_.root = header_.first_dead = kNone;
    header_.allocations = header_.units = 0;
    if (shape_.reserved.from < shape_.reserved.to) {
      extents_[kReserved] = {.from = shape_.reserved.from, .to = shape_.reserved.to};
      insert(kReserved);
    }
    for (Handle handle = kFirstHandle; handle < end_; ++handle) {
      if (extents_[handle].owner != 0) {
        insert(handle);
      } else {
        bury(handle);
      }
    }
  }

 private:
  struct Halves {
    Handle below = kNone;
    Handle above = kNone;
  };

  // Handles come from memory that other processes write.
  [[nodiscard]] bool valid(Handle handle) const { return handle != kNone && handle < end_; }

  void bury(Handle handle) {
    extents_[handle].left = header_.first_dead;
    header_.first_dead = handle;
  }

  // Of a range that holds just this subtree.
  [[nodiscard]] Room room_of(Handle handle, uint32_t from, uint32_t to) const {
    if (!valid(handle)) return Room::of_gap(from, to);
    const Extent& node = extents_[handle];
    return Room::of_gap(from, node.subtree_from) + node.inside + Room::of_gap(node.subtree_to, to);
  }

  Handle summed(Handle handle) {
    Extent& node = extents_[handle];
    node.subtree_from = valid(node.left) ? extents_[node.left].subtree_from : node.from;
    node.subtree_to = valid(node.right) ? extents_[node.right].subtree_to : node.to;
    node.inside = room_of(node.left, node.subtree_from, node.from) + room_of(node.right, node.to, node.subtree_to);
    return handle;
  }

  // NOLINTNEXTLINE(misc-no-recursion): a treap's depth is logarithmic.
  Halves split(Handle handle, uint32_t position) {
    if (!valid(handle)) return {};
    Extent& node = extents_[handle];
    if (node.subtree_to <= position) return {handle, kNone};
    if (node.subtree_from >= position) return {kNone, handle};
    if (node.from < position) {
      const Halves halves = split(node.right, position);
      node.right = halves.below;
      return {summed(handle), halves.above};
    }
    const Halves halves = split(node.left, position);
    node.left = halves.above;
    return {halves.below, summed(handle)};
  }

  // NOLINTNEXTLINE(misc-no-recursion): as above.
  Handle join(Handle below, Handle above) {
    if (!valid(below)) return above;
    if (!valid(above)) return below;
    if (priority(below) > priority(above)) {
      extents_[below].right = join(extents_[below].right, above);
      return summed(below);
    }
    extents_[above].left = join(below, extents_[above].left);
    return summed(above);
  }

  const TableShape& shape_;
  Header& header_;
  Extent* extents_;
  Handle end_;
};

namespace {

// Marks the table as torn for its lifetime.
class Update {
 public:
  explicit Update(bool& whole) : whole_(whole) {
    whole_ = false;
    order_stores();
  }
  ~Update() {
    order_stores();
    whole_ = true;
  }
  Update(const Update&) = delete;
  Update& operator=(const Update&) = delete;

 private:
  bool& whole_;
};

}  // namespace

uint64_t TableShape::cost(uint64_t wanted) const {
  const uint64_t whole_units = std::max<uint64_t>(divide_up(wanted, entries_per_unit), 1);
  return (placement == Placement::kBuddy ? power_of_two(whole_units) : whole_units) * entries_per_unit;
}

uint64_t TableShape::room_for(uint64_t wanted) const {
  const uint64_t each = cost(wanted) / entries_per_unit;
  if (reserved.from == reserved.to) return units / each;
  return reserved.from / each + (units - reserved.to) / each;
}

size_t Table::bytes_needed(const TableShape& shape) {
  return sizeof(Header) + (size_t{kFirstHandle} + shape.max_allocations) * sizeof(Extent);
}

Table::Table(const TableShape& shape, void* memory)
    : shape_(shape), header_(static_cast<Header*>(memory)), extents_(reinterpret_cast<Extent*>(header_ + 1)) {}

void Table::repair_if_torn() {
  if (header_->whole) return;
  const Update update(header_->whole);
  Index(*this).rebuild();
}

std::optional<Table::Handle> Table::allocate(uint64_t entries, Owner owner) {
  if (entries > shape_.entries()) return {};
  repair_if_torn();
  const auto units = static_cast<uint32_t>(shape_.cost(entries) / shape_.entries_per_unit);
  const Room room = Index(*this).room();
  Room wanted{.longest = units};
  if (shape_.placement == Placement::kBuddy) {
    const uint32_t large_enough = room.blocks & ~(units - 1);
    if (large_enough == 0) return {};
    wanted.blocks = 1U << std::countr_zero(large_enough);
  }
  if (!room.offers(wanted)) return {};

  const Handle end = Index::end_of(*this);
  const bool reuse = header_->first_dead >= kFirstHandle && header_->first_dead < end;
  if (!reuse && header_->ever_used >= shape_.max_allocations) return {};
  const Handle handle = reuse ? header_->first_dead : end;
  const uint32_t from = Index(*this).find(wanted);

  const Update update(header_->whole);
  if (reuse) {
    header_->first_dead = extents_[handle].left;
  } else {
    ++header_->ever_used;
  }
  extents_[handle].from = from;
  extents_[handle].to = from + units;
  order_stores();
  extents_[handle].owner = owner;
  Index(*this).insert(handle);
  return handle;
}

void Table::release(Handle handle, Owner owner) {
  if (handle < kFirstHandle || handle >= Index::end_of(*this) || owner == 0 || extents_[handle].owner != owner) return;
  repair_if_torn();
  const Update update(header_->whole);
  extents_[handle].owner = 0;
  Index(*this).erase(handle);
}

void Table::release_all(Owner owner) {
  repair_if_torn();
  for (Handle handle = kFirstHandle; handle < Index::end_of(*this); ++handle) release(handle, owner);
}

uint64_t Table::held_by(Owner owner) const {
  uint64_t units = 0;
  for (Handle handle = kFirstHandle; handle < Index::end_of(*this); ++handle) {
    if (extents_[handle].owner == owner) units += extents_[handle].to - extents_[handle].from;
  }
  return units * shape_.entries_per_unit;
}

uint64_t Table::first_entry(Handle handle) const {
  return handle < Index::end_of(*this) ? uint64_t{extents_[handle].from} * shape_.entries_per_unit : 0;
}

uint64_t Table::largest_free() {
  repair_if_torn();
  const Room room = Index(*this).room();
  return uint64_t{shape_.placement == Placement::kBuddy ? std::bit_floor(room.blocks) : room.longest} *
         shape_.entries_per_unit;
}

TableUse Table::use() const {
  const uint64_t reserved = shape_.reserved.to - shape_.reserved.from;
  return {shape_.entries(), (reserved + header_->units) * shape_.entries_per_unit,
          (reserved + header_->peak_units) * shape_.entries_per_unit, header_->allocations};
}

}  // namespace softhca::adapter
