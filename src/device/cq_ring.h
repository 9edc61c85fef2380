// A CQ's adapter half. A slot is one word, which holds its lap and where the completion is. So a completion is added by
// a single compare-and-swap, and a producer that stops or dies leaves nothing half done in the ring.
#pragma once

#include "device/host.h"

namespace softhca::device {

class RingView {
 public:
  // No completion is at offset 0, which is the segment's header.
  static constexpr Offset kResizeMarker = 0;

  RingView(os::Segment& segment, Offset offset);

  static size_t bytes_for(uint32_t capacity);
  static void initialise(CqRing& ring, uint32_t capacity);

  [[nodiscard]] CqRing& header() const { return *ring_; }

  // What is at `position`, which is not below the ring's first, if it has been filled and not yet reused.
  [[nodiscard]] bool read(uint64_t position, Offset& entry) const {
    // Sequentially consistent: a poll that follows the arming sees every completion that raised no event.
    const uint64_t word = slot(position).load();
    entry = Offset{static_cast<uint32_t>(word)} * kCacheLine;
    return word >> 32 == lap(position);
  }

  enum class Slot : uint8_t { kVacant, kFilled, kMarker, kReused };
  Slot inspect(uint64_t position, uint64_t& word) const;
  // False if the slot no longer holds `word`.
  [[nodiscard]] bool fill(uint64_t position, uint64_t word, Offset entry) const;

 private:
  [[nodiscard]] std::atomic<uint64_t>& slot(uint64_t position) const {
    return trailer<std::atomic<uint64_t>>(*ring_)[(position - ring_->first) & ((uint64_t{1} << slot_bits_) - 1)];
  }
  [[nodiscard]] uint32_t lap(uint64_t position) const { return ((position - ring_->first) >> slot_bits_) + 1; }

  CqRing* ring_;
  uint32_t slot_bits_;
};

// Adds the completion at `cqe` and raises the completion event, if it is asked for. False if the CQ overran instead.
// The caller is announced in `host`, which keeps a resize from freeing the ring.
bool add_completion(Host& host, CqRecord& cq, Cqe& cqe, Offset offset, bool solicited);

// Raises the completion event, if the CQ is armed for it.
void raise_event(Host& host, CqRecord& cq, bool solicited);

// What becomes of a QP whose completion was lost to an overrun.
void fail_for_overrun(Host& host, QpRecord& qp, const CqRecord& cq);

// Writes a token for one event that has fired. False if the channel could not take it.
bool signal_event(Host& host, CqRecord& cq);

}  // namespace softhca::device
