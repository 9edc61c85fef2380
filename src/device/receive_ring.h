// A receive queue's adapter half. A connected QP's own queue has one sender, and is a plain ring. An SRQ and a UD QP's
// queue have many, any of which may die. Their WQEs form a pool, since they complete out of order, and a ring of words
// gives the order of posting. A responder takes one by a compare-and-swap on its state, which names the taker.
#pragma once

#include <optional>
#include <span>

#include "device/cq_ring.h"
#include "device/keys.h"

namespace softhca::device {

// The last word of a WQE in a pool.
struct ReceiveState {
  static constexpr uint64_t kIdle = 0;
  static constexpr uint64_t kClaimed = uint64_t{1} << 63;

  // With the position in it, a stalled responder cannot take a WQE that has been posted again since.
  static constexpr uint64_t posted(uint64_t position) { return position + 1; }
  static constexpr uint64_t claimed(uint32_t qp_index, ProcessId by) {
    return kClaimed | uint64_t{qp_index} << 32 | by;
  }
  static constexpr bool is_claimed_for(uint64_t state, uint32_t qp_index) {
    return state >> 32 == claimed(qp_index, 0) >> 32;
  }
  static constexpr ProcessId claimant(uint64_t state) { return static_cast<ProcessId>(state); }
};

class ReceiveRing {
 public:
  ReceiveRing(Host& host, ReceiveQueueRecord& record) : host_(host), record_(record) {}

  [[nodiscard]] bool is_pool() const { return record_.order != 0; }

  [[nodiscard]] ReceiveWqe& wqe(uint32_t slot) const {
    os::require(slot < record_.slots && record_.stride >= bytes_for(record_.max_sge), EIO);
    return host_.segment().at<ReceiveWqe>(record_.wqes + Offset{slot} * record_.stride, record_.stride);
  }
  static constexpr size_t bytes_for(uint32_t sges) { return sizeof(ReceiveWqe) + sges * sizeof(ibv_sge); }

  // Of a plain ring.
  [[nodiscard]] uint32_t slot_at(uint64_t position) const { return position % std::max(record_.slots, 1U); }
  // Of a pool.
  [[nodiscard]] std::atomic<uint64_t>& state(uint32_t slot) const {
    return host_.segment().at<std::atomic<uint64_t>>(record_.wqes + (Offset{slot} + 1) * record_.stride -
                                                     sizeof(uint64_t));
  }
  // Whether it is posted, and no message has been put in it.
  [[nodiscard]] bool is_untouched(uint32_t slot) const;

  // By the owner of a pool, under the queue's lock, once the WQE is filled in.
  void publish(uint32_t slot);

  // The slot of the WQE that is next for `qp`: the one that it has parked, or else the oldest. `queues` is as for the
  // responder. The caller must park or complete it.
  std::optional<uint32_t> take(QpRecord& qp, QpRecord& queues, ProcessId by);
  // Leaves it for the next piece, or for the next message if this one is never finished. False if it cannot be.
  bool park(uint32_t slot, QpRecord& qp, const QpRecord& queues);

  // describe(Cell) fills in what came of the message. False if the CQ overran.
  template <class Describe>
  bool complete(uint32_t slot, QpRecord& queues, const Agent& agent, bool urgent, Describe describe) {
    CqWriter cq(host_, host_.segment().at<CqRecord>(queues.recv_cq), agent);
    const bool is_added = cq.add(urgent, [&](Cell cell) {
      describe(cell);
      cell.cqe->qp_index = queues.index;
      cell.cqe->wqe = slot;
    });
    if (!is_added) wqe(slot).is_lost = true;
    if (!is_pool()) {
      record_.next = record_.next + 1;
    } else if (is_added) {
      --queues.open_receives;
    }
    return is_added;
  }
  bool complete_in_error(uint32_t slot, QpRecord& queues, const Agent& agent, ibv_wc_status status,
                         uint32_t xrc_target = 0);

  [[nodiscard]] uint64_t capacity(ReceiveWqe& wqe) const;

  // Calls visit(place, length) for each part of the WQE's buffers that `length` bytes from `offset` on go to, until
  // a check or a visit fails.
  template <class Visit>
  Cause scatter(ReceiveWqe& wqe, KeyUse use, uint64_t offset, uint64_t length, Visit visit) const {
    for (const ibv_sge sge : sges(wqe)) {
      if (length == 0) break;
      if (offset >= sge.length) {
        offset -= sge.length;
        continue;
      }
      const auto bytes = static_cast<uint32_t>(std::min(sge.length - offset, length));
      const Access access =
          check_access(host_, use, record_.pd, IBV_ACCESS_LOCAL_WRITE, {sge.addr + offset, bytes, sge.lkey});
      const Cause cause = access.cause == Cause::kNone ? visit(access.place, bytes) : access.cause;
      if (cause != Cause::kNone) return cause;
      length -= bytes;
      offset = 0;
    }
    return length == 0 ? Cause::kNone : Cause::kReceiveTooSmall;
  }

  [[nodiscard]] std::span<const ibv_sge> sges(ReceiveWqe& wqe) const {
    return {trailer<ibv_sge>(wqe), std::min<uint32_t>(wqe.sge_count, record_.max_sge)};
  }
  [[nodiscard]] Host& host() const { return host_; }
  [[nodiscard]] const ReceiveQueueRecord& record() const { return record_; }

 private:
  [[nodiscard]] std::atomic<uint64_t>& order(uint64_t position) const {
    return host_.segment().at<std::atomic<uint64_t>>(record_.order +
                                                     (position & record_.order_mask) * sizeof(uint64_t));
  }
  std::optional<uint32_t> claim(uint64_t claim);
  void check_limit(uint64_t position);
  void prefetch(uint64_t position) const;

  Host& host_;
  ReceiveQueueRecord& record_;
};

}  // namespace softhca::device
