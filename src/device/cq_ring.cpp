#include "device/cq_ring.h"

#include <bit>

#include "os/clock.h"

namespace softhca::device {
namespace {

// One slot more than the capacity, so that even a full ring has room for the resize marker.
uint32_t slot_bits_for(uint32_t capacity) { return std::bit_width(capacity); }

size_t bytes_with(uint32_t slot_bits) { return sizeof(CqRing) + (sizeof(uint64_t) << slot_bits); }

bool is_full(const CqRecord& cq, CqRing& ring, uint64_t position) {
  if (position < ring.polled + ring.capacity) return false;
  // Acquire: the poller has finished with the slot that this lets us reuse.
  const uint64_t polled = cq.polled.load(std::memory_order_acquire);
  ring.polled = polled;
  return position >= polled + ring.capacity;
}

bool append(os::Segment& segment, CqRecord& cq, Offset entry) {
  RingView ring(segment, cq.ring);
  uint64_t position = std::max<uint64_t>(ring.header().tail, ring.header().first);
  for (;;) {
    uint64_t word = 0;

    switch (ring.inspect(position, word)) {
      case RingView::Slot::kVacant:
        if (is_full(cq, ring.header(), position)) return false;
        if (!ring.fill(position, word, entry)) break;
        ring.header().tail = position + 1;
        return true;
      case RingView::Slot::kFilled: ++position; break;
      case RingView::Slot::kMarker: ring = RingView(segment, ring.header().next); break;
      case RingView::Slot::kReused:
        // In this order: the poller passes a marker only after it has published the new ring.
        position = cq.polled;
        ring = RingView(segment, cq.ring);
        position = std::max(position, ring.header().first);
        break;
    }
  }
}

}  // namespace

RingView::RingView(os::Segment& segment, Offset offset) : slot_bits_(segment.at<CqRing>(offset).slot_bits) {
  os::require(slot_bits_ <= 32, EIO);
  ring_ = &segment.at<CqRing>(offset, bytes_with(slot_bits_));
}

size_t RingView::bytes_for(uint32_t capacity) { return bytes_with(slot_bits_for(capacity)); }

void RingView::initialise(CqRing& ring, uint32_t capacity) {
  ring.capacity = capacity;
  ring.slot_bits = slot_bits_for(capacity);
}

RingView::Slot RingView::inspect(uint64_t position, uint64_t& word) const {
  // A load would fetch the line from a spinning poller twice: to be read, and then to be written.
  word = slot(position).fetch_add(0, std::memory_order_acquire);
  const uint32_t laps_ago = lap(position) - static_cast<uint32_t>(word >> 32);
  if (laps_ago == 0) return static_cast<uint32_t>(word) == kResizeMarker ? Slot::kMarker : Slot::kFilled;
  return laps_ago == 1 ? Slot::kVacant : Slot::kReused;
}

bool RingView::fill(uint64_t position, uint64_t word, Offset entry) const {
  static_assert(os::Segment::chunk_end(os::Segment::kChunks - 1) / kCacheLine <= uint64_t{1} << 32);
  return slot(position).compare_exchange_strong(word, uint64_t{lap(position)} << 32 | entry / kCacheLine);
}

void raise_event(Host& host, CqRecord& cq, bool solicited) {
  // Sequentially consistent, after the completion: either we see the CQ armed, or the poll that follows sees it.
  CqRecord::Notification seen = cq.notification;
  // An earlier event has no token yet. Its producer may have died, and a sleeper would then never wake.
  if (seen.fired != cq.signalled) host.call_attention(cq.task);
  const auto needed = static_cast<uint32_t>(solicited ? Arm::kSolicited : Arm::kAll);
  while (seen.arm >= needed) {
    if (!cq.notification.compare_exchange_weak(seen, {.fired = seen.fired + 1})) continue;
    if (!signal_event(host, cq)) {
      cq.signal_refused = true;
      host.call_attention(cq.task);
    }
    return;
  }
}

bool add_completion(Host& host, CqRecord& cq, Cqe& cqe, Offset offset, bool solicited) {
  cqe.timestamp = cq.stamps ? os::nanoseconds_now() : 0;
  // Once it is in the ring, the completion is the poller's.
  const bool urgent = solicited || cqe.status != IBV_WC_SUCCESS;
  const bool broken = cq.failed || (cq.overruns.load(std::memory_order_relaxed) != 0 && !cq.survives_overrun());
  if (broken) return false;
  if (!append(host.segment(), cq, offset)) {
    ++cq.overruns;
    host.call_attention(cq.task);
    return false;
  }
  if (cq.has_channel) raise_event(host, cq, urgent);
  return true;
}

void fail_for_overrun(Host& host, QpRecord& qp, const CqRecord& cq) {
  // Under the other rules the CQ's event, or the device's, is the only one.
  if (cq.failed) qp.was_sabotaged = true;
  if (host.fail_qp(qp) && (cq.failed || cq.on_overrun == adapter::Overrun::kCqError))
    host.raise(qp, IBV_EVENT_QP_FATAL);
}

bool signal_event(Host& host, CqRecord& cq) {
  if (!host.signal(cq.channel, cq.index)) return false;
  // The owner may have stood in for a slow producer, and the count must not pass the events.
  uint32_t signalled = cq.signalled;
  while (signalled != cq.notification.load().fired && !cq.signalled.compare_exchange_weak(signalled, signalled + 1)) {
  }
  return true;
}

}  // namespace softhca::device
