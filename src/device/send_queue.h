#pragma once

#include "device/cq.h"

namespace softhca::device {

// Followed by its SGEs, its inline data or a WindowBinding.
struct SendWqe {
  Cqe cqe;  // until it has run, `status` says whether it is fit to
  Operation operation;
  uint32_t srq_num;
  uint16_t sge_count;
  bool is_inline;
  bool signalled : 1;
  bool fenced : 1;
  bool is_delivered : 1;  // and only its completion is still to come
  bool is_taken_up : 1;   // by a link, from the Backlog
};

struct SendQueueShape {
  uint32_t requested;
  ibv_qp_cap cap;
  bool signal_all;
};

// A send queue's driver half: it checks and stores requests. The caller holds the QP's send lock.
class SendQueue final : public WorkQueue {
 public:
  SendQueue(QueuePair& pair, QpRecord& qp, const SendQueueShape& shape, CompletionQueue& cq);

  // Stores a request behind the head, where the adapter half does not see it yet. Returns 0 or the post's error.
  int stage(const ibv_send_wr& request);
  void unstage() { staged_ = 0; }
  // Hands the staged requests over, and rings the doorbell if the adapter has one.
  void commit(const Doorbells::Assignment& doorbell);
  [[nodiscard]] bool is_full();
  [[nodiscard]] const ibv_qp_cap& cap() const { return cap_; }

  // The adapter half's cursor: the oldest request that has not finished, if there is one.
  [[nodiscard]] SendWqe* oldest() const { return finished_ == qp_.sends.head ? nullptr : &wqe(finished_); }
  [[nodiscard]] SendWqe* unfinished(uint32_t position) const {
    return qp_.sends.head - finished_ <= position ? nullptr : &wqe(finished_ + position);
  }
  [[nodiscard]] SendWqe* second_oldest() const { return unfinished(1); }
  void finish_oldest() { ++finished_; }
  [[nodiscard]] Offset offset_of(const SendWqe& wqe) const;
  // Where a datagram is to go.
  [[nodiscard]] Envelope& destination(SendWqe& wqe) const;

  void retire(uint32_t wqe) override;
  // Once the CQ holds none of its completions.
  void clear();

  // `count` is how many requests were posted before it.
  [[nodiscard]] SendWqe& wqe(uint32_t count) const {
    return *reinterpret_cast<SendWqe*>(wqes_ + (count & mask_) * stride_);
  }
  [[nodiscard]] uint32_t slots() const { return mask_ + 1; }
  [[nodiscard]] uint32_t staged() const { return staged_; }

 private:
  [[nodiscard]] uint32_t max_sges(const SendWqe& wqe) const;
  [[nodiscard]] uint32_t find_faults(const ibv_send_wr& request, const SendWqe& wqe, uint64_t length);
  [[nodiscard]] ibv_wc_status check_length(const Operation& operation, uint64_t length) const;
  void store_data(const ibv_send_wr& request, SendWqe& wqe);

  QueuePair& pair_;
  const adapter::Profile& profile_;
  QpRecord& qp_;
  CompletionQueue& cq_;
  ibv_qp_cap cap_;
  bool signal_all_;
  uint32_t opcodes_;
  uint32_t mask_;
  size_t stride_;
  os::Block block_;
  std::byte* wqes_;
  uint32_t staged_ = 0;
  uint32_t finished_ = 0;
  SendWqe refused_{};  // takes a request that finds no slot, for the checker to describe
};

// A bit for each ibv_wr_opcode that such a QP can post.
uint32_t opcodes_for(const adapter::Profile& profile, ibv_qp_type type);

}  // namespace softhca::device
