#include "device/receive_ring.h"

namespace softhca::device {

bool ReceiveRing::is_untouched(uint32_t slot) const {
  if (is_pool()) return pool().is_untouched(slot);
  const uint64_t first = std::max<uint64_t>(record_.next, record_.begun);
  return first + slot_at(slot + record_.slots - slot_at(first)) < record_.posted;
}

std::optional<uint32_t> ReceiveRing::take(QpRecord& qp, QpRecord& queues, ProcessId by) {
  if (is_pool()) return pool().take(qp, queues, by);
  const uint64_t position = record_.next;
  // Acquire: the owner has filled the WQE in.
  return position < record_.posted.load(std::memory_order_acquire) ? std::optional(slot_at(position)) : std::nullopt;
}

[[gnu::noinline]] bool ReceiveRing::park(uint32_t slot, QpRecord& qp, const QpRecord& queues) {
  if (is_pool()) return pool().park(slot, qp, queues);
  record_.begun = record_.next + 1;
  return true;
}

[[gnu::noinline]] bool ReceiveRing::complete_in_error(uint32_t slot, QpRecord& queues, const Agent& agent,
                                                      ibv_wc_status status, uint32_t xrc_target) {
  return complete(slot, queues, agent, true, [&](Cell cell) {
    *cell.cqe = {.src_qp = xrc_target, .status = static_cast<uint8_t>(status), .opcode = IBV_WC_RECV};
  });
}

uint64_t ReceiveRing::capacity(ReceiveWqe& wqe) const {
  uint64_t bytes = 0;
  for (const ibv_sge& sge : sges(wqe)) bytes += sge.length;
  return bytes;
}

}  // namespace softhca::device
