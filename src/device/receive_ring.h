// A receive queue's adapter half. WQEs form a pool, because an SRQ's complete out of order; a ring of words gives the
// order in which they were posted. A responder takes one by a compare-and-swap on its state, which names the taker.
#pragma once

#include <optional>
#include <span>

#include "device/keys.h"

namespace softhca::device {

// ReceiveWqe::state.
struct ReceiveState {
  static constexpr uint64_t kIdle = 0;
  static constexpr uint64_t kClaimed = uint64_t{1} << 63;
  static constexpr uint64_t kLost = uint64_t{1} << 62;  // claimed, and its completion overran the CQ

  // With the position in it, a stalled responder cannot take a WQE that has been posted again since.
  static constexpr uint64_t posted(uint64_t position) { return position + 1; }
  static constexpr uint64_t claimed(uint32_t qp_index, ProcessId by) {
    return kClaimed | uint64_t{qp_index} << 32 | by;
  }
  static constexpr bool is_claimed_for(uint64_t state, uint32_t qp_index) {
    return (state & ~kLost) >> 32 == claimed(qp_index, 0) >> 32;
  }
  static constexpr ProcessId claimant(uint64_t state) { return static_cast<ProcessId>(state); }
};

class ReceiveRing {
 public:
  ReceiveRing(Host& host, ReceiveQueueRecord& record) : host_(host), record_(record) {}

  [[nodiscard]] Offset offset_of(uint32_t slot) const { return record_.wqes + Offset{slot} * record_.stride; }
  [[nodiscard]] ReceiveWqe& wqe(uint32_t slot) const {
    os::require(slot < record_.depth, EIO);
    return host_.segment().at<ReceiveWqe>(offset_of(slot), sizeof(ReceiveWqe) + record_.max_sge * sizeof(ibv_sge));
  }

  // By the owner, under the queue's lock, once the WQE is filled in.
  void publish(uint32_t slot);

  // The slot of the oldest posted WQE, which now has state `claim`.
  std::optional<uint32_t> claim(uint64_t claim);

  // Gives a claimed WQE the completion in its `cqe`. False if the CQ overran.
  bool complete(uint32_t slot, const QpRecord& qp, bool solicited);
  bool complete_in_error(uint32_t slot, const QpRecord& qp, ibv_wc_status status, uint32_t xrc_target = 0);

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
    return {trailer<ibv_sge>(wqe), std::min(wqe.sge_count, record_.max_sge)};
  }
  [[nodiscard]] const ReceiveQueueRecord& record() const { return record_; }

 private:
  [[nodiscard]] std::atomic<uint64_t>& order(uint64_t position) const {
    return host_.segment().at<std::atomic<uint64_t>>(record_.order +
                                                     (position & record_.order_mask) * sizeof(uint64_t));
  }
  void check_limit(uint64_t position);
  void prefetch(uint64_t position) const;

  Host& host_;
  ReceiveQueueRecord& record_;
};

}  // namespace softhca::device
