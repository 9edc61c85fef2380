// A receive queue's adapter half. A connected QP's own queue has one responder at a time, and is a plain ring. Any
// other is a pool.
#pragma once

#include <optional>
#include <span>

#include "device/cq_ring.h"
#include "device/keys.h"
#include "device/receive_pool.h"

namespace softhca::device {

// A queue's WQEs, for one who keeps its own count of their slots.
class WqeArray {
 public:
  WqeArray() = default;
  WqeArray(os::Segment& segment, const ReceiveQueueRecord& record)
      : stride_(record.stride),
        slots_(record.slots),
        first_(&segment.at<std::byte>(record.wqes, size_t{slots_} * stride_)) {}

  ReceiveWqe& operator[](uint32_t slot) const {
    return *reinterpret_cast<ReceiveWqe*>(first_ + size_t{slot} * stride_);
  }
  [[nodiscard]] uint32_t after(uint32_t slot, uint32_t steps = 1) const {
    return slot + steps < slots_ ? slot + steps : slot + steps - slots_;
  }
  [[nodiscard]] uint32_t slots() const { return slots_; }
  [[nodiscard]] uint32_t stride() const { return stride_; }

 private:
  uint32_t stride_ = 0;
  uint32_t slots_ = 0;
  std::byte* first_ = nullptr;
};

class ReceiveRing {
 public:
  ReceiveRing(Host& host, ReceiveQueueRecord& record) : host_(host), record_(record) {}

  [[nodiscard]] bool is_pool() const { return record_.order != 0; }
  [[nodiscard]] ReceivePool pool() const { return {host_, record_}; }

  [[nodiscard]] ReceiveWqe& wqe(uint32_t slot) const {
    os::require(slot < record_.slots && record_.stride >= bytes_for(record_.max_sge), EIO);
    return host_.segment().at<ReceiveWqe>(record_.wqes + Offset{slot} * record_.stride, record_.stride);
  }
  static constexpr size_t bytes_for(uint32_t sges) { return sizeof(ReceiveWqe) + sges * sizeof(ibv_sge); }

  // Whether it is posted, and no message has been put in it.
  [[nodiscard]] bool is_untouched(uint32_t slot) const;

  // The slot of the WQE that is next for `qp`: the one that it has parked, or else the oldest. `queues` is as for the
  // responder. The caller must park or complete it.
  std::optional<uint32_t> take(QpRecord& qp, QpRecord& queues, ProcessId by);
  // Leaves it for the next piece, or for the next message if this one is never finished. False if it cannot be.
  bool park(uint32_t slot, QpRecord& qp, const QpRecord& queues);

  // describe(Cell) fills in what came of the message. False if the CQ overran.
  template <class Describe>
  bool complete(uint32_t slot, QpRecord& queues, const Agent& agent, bool urgent, Describe describe) {
    CqWriter cq(host_, host_.segment().at<CqRecord>(queues.recv_cq), agent);
    return complete(slot, queues, cq, urgent, describe);
  }
  template <class Describe>
  bool complete(uint32_t slot, QpRecord& queues, CqWriter& cq, bool urgent, Describe describe) {
    const bool is_added = cq.add(urgent, [&](Cell cell) {
      describe(cell);
      cell.cqe->qp_index = queues.index;
      cell.cqe->wqe = slot;
    });
    if (!is_added) wqe(slot).is_lost = true;
    if (!is_pool()) {
      // It has no other writer. If we die before this, the owner goes by the completion.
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
  [[nodiscard]] uint32_t slot_at(uint64_t position) const { return position % std::max(record_.slots, 1U); }

  Host& host_;
  ReceiveQueueRecord& record_;
};

}  // namespace softhca::device
