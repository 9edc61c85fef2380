#include "device/receive_pool.h"

namespace softhca::device {
namespace {

// A word of the order ring: the low half of its position plus 1, then a slot.
constexpr uint64_t order_word(uint64_t position, uint32_t slot) { return (position + 1) << 32 | slot; }

// How far the word's position is ahead of `position`.
constexpr int32_t lead(uint64_t word, uint64_t position) { return static_cast<int32_t>((word >> 32) - (position + 1)); }

}  // namespace

void ReceivePool::publish(uint32_t slot) {
  const uint64_t position = record_.posted.load(std::memory_order_relaxed);
  // Release, all three: a responder that finds the WQE by any of them sees its SGEs.
  state(slot).store(ReceiveState::posted(position), std::memory_order_release);
  order(position).store(order_word(position, slot), std::memory_order_release);
  record_.posted.store(position + 1, std::memory_order_release);
}

bool ReceivePool::is_untouched(uint32_t slot) const {
  const uint64_t word = state(slot);
  return word != ReceiveState::kIdle && word < ReceiveState::kClaimed;
}

std::optional<uint32_t> ReceivePool::take(QpRecord& qp, QpRecord& queues, ProcessId by) {
  const uint64_t claimed = ReceiveState::claimed(queues.index, by);
  if (qp.parked_receive.load(std::memory_order_relaxed) != 0) {
    if (const uint32_t parked = qp.parked_receive.exchange(0); parked != 0) {
      os::require(parked <= record_.slots, EIO);
      // An exchange, to acquire what the owner posted: another process made the claim that did so before.
      state(parked - 1).exchange(claimed);
      return parked - 1;
    }
  }
  // Counted first, so that the owner looks for the WQE if we die with it.
  ++queues.open_receives;
  const std::optional<uint32_t> slot = claim(claimed);
  if (!slot) --queues.open_receives;
  return slot;
}

bool ReceivePool::park(uint32_t slot, QpRecord& qp, const QpRecord& queues) {
  state(slot) = ReceiveState::claimed(queues.index, host_.id());
  uint32_t none = 0;
  // Only a sender whose turn was taken from it can find another parked.
  return qp.parked_receive.compare_exchange_strong(none, slot + 1);
}

std::optional<uint32_t> ReceivePool::claim(uint64_t claim) {
  // Acquire, twice: see publish.
  for (uint64_t position = record_.next;;) {
    const uint64_t word = order(position).load(std::memory_order_acquire);
    if (lead(word, position) == 0) {
      const auto slot = static_cast<uint32_t>(word);
      os::require(slot < record_.slots, EIO);
      uint64_t posted = ReceiveState::posted(position++);
      if (!state(slot).compare_exchange_strong(posted, claim)) continue;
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

void ReceivePool::check_limit(uint64_t position) {
  uint32_t limit = record_.limit.load(std::memory_order_relaxed);
  if (limit == 0 || record_.posted >= position + limit) return;
  // Of several responders, only the one that disarms the limit reports it.
  if (!record_.limit.compare_exchange_strong(limit, 0)) return;
  ++record_.limit_events;
  host_.call_attention(record_.task);
}

// The next WQE was last written by its owner, on another core.
void ReceivePool::prefetch(uint64_t position) const {
  const uint64_t word = order(position).load(std::memory_order_relaxed);
  if (lead(word, position) != 0) return;
  if (const auto slot = static_cast<uint32_t>(word); slot < record_.slots) os::prefetch_for_write(&state(slot));
  __builtin_prefetch(&order(position + kCacheLine / sizeof(uint64_t)));
}

}  // namespace softhca::device
