#include "device/receive_ring.h"

#include "device/cq_ring.h"

namespace softhca::device {
namespace {

// A word of the order ring: the low half of its position plus 1, then a slot.
constexpr uint64_t order_word(uint64_t position, uint32_t slot) { return (position + 1) << 32 | slot; }

// How far the word's position is ahead of `position`.
constexpr int32_t lead(uint64_t word, uint64_t position) { return static_cast<int32_t>((word >> 32) - (position + 1)); }

}  // namespace

void ReceiveRing::publish(uint32_t slot) {
  const uint64_t position = record_.posted.load(std::memory_order_relaxed);
  // Release, all three: a responder that finds the WQE by any of them sees its SGEs.
  wqe(slot).state.store(ReceiveState::posted(position), std::memory_order_release);
  order(position).store(order_word(position, slot), std::memory_order_release);
  record_.posted.store(position + 1, std::memory_order_release);
}

std::optional<uint32_t> ReceiveRing::claim(uint64_t claim) {
  for (uint64_t position = record_.next;;) {
    const uint64_t word = order(position).load(std::memory_order_acquire);
    if (lead(word, position) == 0) {
      const auto slot = static_cast<uint32_t>(word);
      uint64_t posted = ReceiveState::posted(position++);
      if (!wqe(slot).state.compare_exchange_strong(posted, claim)) continue;
      record_.next = position;
      check_limit(position);
      prefetch(position);
      return slot;
    }
    const uint64_t posted = record_.posted.load(std::memory_order_acquire);
    if (position >= posted) return std::nullopt;
    // The hint was a lap or more behind, or else the WQE has only just been posted.
    if (lead(word, position) > 0) ++position;
    if (posted > record_.depth) position = std::max(position, posted - record_.depth);
  }
}

void ReceiveRing::check_limit(uint64_t position) {
  uint32_t limit = record_.limit.load(std::memory_order_relaxed);
  if (limit == 0 || record_.posted >= position + limit) return;
  // Of several responders, only the one that disarms the limit reports it.
  if (!record_.limit.compare_exchange_strong(limit, 0)) return;
  ++record_.limit_events;
  host_.call_attention(record_.task);
}

// The next WQE was last written by its owner, on another core.
void ReceiveRing::prefetch(uint64_t position) const {
  const uint64_t word = order(position).load(std::memory_order_relaxed);
  if (lead(word, position) != 0) return;
  ReceiveWqe& next = wqe(static_cast<uint32_t>(word));
  os::prefetch_for_write(&next.cqe);
  os::prefetch_for_write(&next.state);
  __builtin_prefetch(trailer<ibv_sge>(next));
  __builtin_prefetch(&order(position + kCacheLine / sizeof(uint64_t)));
}

bool ReceiveRing::complete(uint32_t slot, const QpRecord& qp, bool solicited) {
  ReceiveWqe& claimed = wqe(slot);
  claimed.cqe.qp_index = qp.index;
  claimed.cqe.wqe = slot;
  if (add_completion(host_, host_.segment().at<CqRecord>(qp.recv_cq), claimed.cqe, offset_of(slot), solicited)) {
    return true;
  }
  claimed.state |= ReceiveState::kLost;
  return false;
}

bool ReceiveRing::complete_in_error(uint32_t slot, const QpRecord& qp, ibv_wc_status status, uint32_t xrc_target) {
  Cqe& cqe = wqe(slot).cqe;
  cqe = {.wr_id = cqe.wr_id, .src_qp = xrc_target, .status = static_cast<uint8_t>(status), .opcode = IBV_WC_RECV};
  return complete(slot, qp, false);
}

uint64_t ReceiveRing::capacity(ReceiveWqe& wqe) const {
  uint64_t bytes = 0;
  for (const ibv_sge& sge : sges(wqe)) bytes += sge.length;
  return bytes;
}

}  // namespace softhca::device
