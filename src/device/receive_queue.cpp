#include "device/receive_queue.h"

#include <numeric>

#include "device/copy.h"
#include "device/cq.h"
#include "os/tools.h"

namespace softhca::device {

using adapter::fault_bit;
using adapter::PostFault;

ReceiveQueue::ReceiveQueue(Object& holder, const ReceiveQueueShape& shape, CompletionQueue* cq)
    : holder_(holder),
      context_(holder.owner()),
      cq_(cq),
      errors_(cq == nullptr ? context_.profile().post.srq : context_.profile().post.recv),
      under_valgrind_(os::under_valgrind()),
      record_(context_.process().receive_queues()),
      ring_(context_.process().host(), *record_),
      thread_check_(holder),
      free_slots_(std::bit_ceil(shape.depth)) {
  os::require(shape.max_sge <= kMaxSges, EINVAL);
  std::iota(free_slots_.begin(), free_slots_.end(), 0);
  // Out of order, or the poller's core would prefetch the next WQE away from the responder that is about to fill it.
  constexpr std::array<uint32_t, 16> kShuffle{0, 8, 3, 13, 6, 1, 11, 4, 15, 9, 2, 12, 7, 14, 5, 10};
  for (uint32_t i = 0; i < shape.depth / 16 * 16; ++i) free_slots_[i] = i / 16 * 16 + kShuffle[i % 16];
  const size_t stride = os::round_up(sizeof(ReceiveWqe) + shape.max_sge * sizeof(ibv_sge), kCacheLine);
  wqes_ = os::Block(context_.process().arena(), std::max(shape.depth, 1U) * stride);
  // Twice as long as need be, so that in a full queue the newest word does not share a line with the oldest.
  order_ = os::Block(context_.process().arena(), 2 * free_slots_.size() * sizeof(uint64_t));
  record_->wqes = wqes_.offset();
  record_->order = order_.offset();
  record_->order_mask = 2 * free_slots_.size() - 1;
  record_->depth = shape.depth;
  record_->stride = stride;
  record_->max_sge = shape.max_sge;
  record_->pd = shape.pd;
  record_->index = record_.index();
  record_->adapter = context_.device().position();
  record_->is_srq = cq == nullptr;
  record_->counters.requested = shape.requested;
  record_->counters.granted = shape.depth;
}

int ReceiveQueue::post(ibv_recv_wr* request, ibv_recv_wr** bad, uint32_t faults) {
  for (; request != nullptr; request = request->next) {
    uint32_t own = 0;
    if (!has_room(record_->counters, 0, [&] { await_pollers(); })) own |= fault_bit(PostFault::kFull);
    if (static_cast<uint32_t>(request->num_sge) > record_->max_sge) own |= fault_bit(PostFault::kSges);
    if ((faults | own) != 0) [[unlikely]] {
      const int error = errors_.first(faults | own);
      notify(&Observer::on_bad_post, holder_,
             BadPost{faults | own, error == 0 && own != 0 ? EINVAL : error, static_cast<uint32_t>(request->num_sge)});
      // Whatever a profile says, such a request cannot be stored.
      if (error != 0 || own != 0) {
        *bad = request;
        return error != 0 ? error : EINVAL;
      }
    }
    store(*request);
  }
  return 0;
}

void ReceiveQueue::await_pollers() {
  if (context_.profile().post.slot_release == adapter::SlotRelease::kOnFinish) {
    cq_ != nullptr ? cq_->collect() : context_.collect_completions();
  } else if (cq_ != nullptr) {
    cq_->await_pollers();
  }
}

void ReceiveQueue::store(const ibv_recv_wr& request) {
  const uint32_t slot = free_slots_[record_->counters.head.load(std::memory_order_relaxed) & (free_slots_.size() - 1)];
  ReceiveWqe& wqe = ring_.wqe(slot);
  wqe.cqe.wr_id = request.wr_id;
  wqe.sge_count = request.num_sge;
  for (int i = 0; i < request.num_sge; ++i) trailer<ibv_sge>(wqe)[i] = request.sg_list[i];
  wqe.forced_status = IBV_WC_SUCCESS;
  advance_head(record_->counters, 1);
  notify(&Observer::on_post_receive, *this, wqe, slot);
  ring_.publish(slot);
}

void ReceiveQueue::unload(const Cqe& cqe, bool early) {
  ReceiveWqe& wqe = ring_.wqe(cqe.wqe);
  if (const uint32_t carried = cqe.carried_length; carried != 0) {
    os::require(carried <= kMaxCarried, EIO);
    os::Segment& segment = context_.process().host().segment();
    const std::byte* from = wqe.carried.data();
    ring_.scatter(wqe, KeyUse::kCarried, cqe.carried_offset, carried, [&](Place place, uint32_t length) {
      // A program that is tearing down may have unmapped the buffer already.
      if (early) {
        os::read_at(segment.fd(), segment.find(from).value(), place.address, length);
      } else {
        std::memcpy(os::pointer_to(place.address), from, length);
      }
      from += length;
      return Cause::kNone;
    });
  }
  if (under_valgrind_ && cqe.opcode == IBV_WC_RECV) [[unlikely]] {
    ring_.scatter(wqe, KeyUse::kCarried, 0, cqe.byte_len, [](Place place, uint32_t length) {
      os::mark_defined(os::pointer_to(place.address), length);
      return Cause::kNone;
    });
  }
  // Tells it from a WQE that was claimed and abandoned.
  wqe.state.store(ReceiveState::kIdle, std::memory_order_relaxed);
}

void ReceiveQueue::retire(uint32_t wqe) {
  const std::lock_guard lock(retiring_);
  const uint32_t tail = record_->counters.tail.load(std::memory_order_relaxed);
  free_slots_[(tail + record_->depth) & (free_slots_.size() - 1)] = wqe;
  record_->counters.tail.store(tail + 1, std::memory_order_release);
}

void ReceiveQueue::end(uint32_t slot, QpRecord& qp, Ending ending) {
  ReceiveWqe& wqe = ring_.wqe(slot);
  if (ending == Ending::kFlush && (wqe.state & ReceiveState::kLost) == 0) {
    const Announcement announced = context_.process().announce();
    if (ring_.complete_in_error(slot, qp, IBV_WC_WR_FLUSH_ERR)) return;
  }
  wqe.state = ReceiveState::kIdle;
  retire(slot);
}

template <class IsAbandoned>
void ReceiveQueue::end_claimed(QpRecord& qp, CompletionQueue& cq, Ending ending, IsAbandoned is_abandoned) {
  std::vector<std::pair<uint32_t, uint64_t>> suspects;
  for (uint32_t slot = 0; slot < record_->depth; ++slot) {
    const uint64_t state = ring_.wqe(slot).state;
    if (ReceiveState::is_claimed_for(state, qp.index) && is_abandoned(state)) suspects.emplace_back(slot, state);
  }
  // A claimant may have died just after adding the completion. Collecting it makes that WQE idle.
  cq.collect();
  for (const auto& [slot, state] : suspects) {
    if (ring_.wqe(slot).state == state) end(slot, qp, ending);
  }
}

void ReceiveQueue::drain(QpRecord& qp, CompletionQueue& cq, Ending ending) {
  if (qp.open_receives != 0) end_claimed(qp, cq, ending, [](uint64_t /*state*/) { return true; });
  qp.open_receives = 0;
  qp.parked_receive = 0;
  if (record_->is_srq) return;
  const uint64_t claim = ReceiveState::claimed(qp.index, context_.process().host().id());
  while (const std::optional<uint32_t> slot = ring_.claim(claim)) end(*slot, qp, ending);
}

void ReceiveQueue::flush_orphans(QpRecord& qp, CompletionQueue& cq) {
  const Membership& members = context_.process().fabric().members();
  end_claimed(qp, cq, Ending::kFlush, [&](uint64_t state) { return members.is_gone(ReceiveState::claimant(state)); });
}

}  // namespace softhca::device
