#pragma once

#include <deque>
#include <functional>
#include <unordered_map>

#include "device/cq_ring.h"
#include "device/work_queue.h"
#include "os/arena.h"

namespace softhca::device {

class Context;
class QueuePair;
class ReceiveQueue;

// Those of a QP's queues that complete on one CQ.
struct Attachment {
  uint32_t qp_num;  // 0 for an XRC SRQ, whose completions have their target's number in `src_qp`
  bool datagrams;
  WorkQueue* sends;
  ReceiveQueue* receives;
  QueuePair* pair;
};

struct Completion {
  ibv_wc wc;
  uint64_t timestamp;
  WorkQueue* queue;  // whose slot it holds; null if that is free already
  uint32_t wqe;
  uint32_t qp_index;
  bool is_receive;
};

// A CQ's driver half: it turns the ring's entries into completions, in order. The caller holds the CQ's lock.
// Completions that had to leave the ring early wait in a backlog, and count against the CQ's size until polled.
class CqReader {
 public:
  // With `overwrites`, completions beyond the CQ's size displace the oldest.
  CqReader(Context& context, CqRecord& record, bool overwrites);

  // Needs no lock.
  [[nodiscard]] os::Block make_ring(uint32_t capacity) const;
  void start(os::Block ring);
  // Ends the ring with a marker, and exchanges it for `ring`. If `check_unpolled` throws, nothing has changed.
  void switch_to(os::Block& ring, const std::function<void(uint32_t)>& check_unpolled);
  [[nodiscard]] uint32_t capacity() const { return capacity_; }

  void attach(uint32_t qp_index, const Attachment& queues) { attached_.emplace(qp_index, queues); }
  void detach(uint32_t qp_index) {
    attached_.erase(qp_index);
    latest_index_ = kNoQp;
  }

  bool take(Completion& completion);
  int take(int count, ibv_wc* completions);
  // After `taken` completions, updates the most that the CQ has held.
  void note_peak(uint32_t taken);
  // Empties the ring into the backlog. Returns the number of unpolled completions.
  uint32_t collect();
  void purge(uint32_t qp_index);
  void for_each_unpolled(const std::function<void(uint32_t qp_num, bool is_receive)>& visit) const;

 private:
  static constexpr uint32_t kNoQp = ~0U;
  enum class When : uint8_t { kPolled, kEarly };

  // `wc` is the completion's own, or the program's.
  bool read(Completion& completion, ibv_wc& wc, When when);
  const Attachment& find_attachment(uint32_t qp_index);
  int take_with_care(int count, ibv_wc* completions);
  void consume(const Completion& completion);

  Host& host_;
  CqRecord& record_;
  bool overwrites_;
  bool frees_on_finish_;
  bool rubbish_in_undefined_;
  os::Block block_;
  RingView ring_;
  Relaxed<uint32_t> capacity_;
  uint64_t position_ = 0;
  std::deque<Completion> backlog_;
  std::unordered_map<uint32_t, Attachment> attached_;
  uint32_t latest_index_ = kNoQp;
  Attachment latest_{};
  os::Arena& arena_;
};

}  // namespace softhca::device
