#include "device/host.h"

namespace softhca::device {

[[gnu::noinline]] void Host::call_attention(TaskId task) {
  os::require(task < kMaxTasks, EIO);
  constexpr uint32_t kBits = Attention::kBits;
  Attention& attention = header().attention;
  // Bottom up, and the owner clears top down, so that no bit is stranded below a clear one.
  attention.tasks[task / kBits] |= uint64_t{1} << task % kBits;
  attention.groups[task / kBits / kBits] |= uint64_t{1} << task / kBits % kBits;
  call_attention();
}

void Host::call_attention() {
  header().attention.any = true;
  wake();
}

void Host::wake() {
  Attention& attention = header().attention;
  // Either we see the thread asleep, or it sees our work before it sleeps: both sides are sequentially consistent.
  // The sleep is marked as ended only afterwards, so a waker that dies halfway does not silence the next.
  const uint32_t sleep = attention.sleeps;
  if (sleep % 2 == 1 && attention.woken != sleep && send_wakeup()) attention.woken = sleep;
}

[[gnu::noinline]] bool Host::fail_qp(QpRecord& qp) {
  if (!can_receive(qp.state)) return false;
  // The owner hears first, so that it finishes the move and flushes if we die halfway.
  const bool first = !qp.failing.exchange(true);
  call_attention(qp.task);
  enter_error_state(qp);
  return first;
}

[[gnu::noinline]] void fail_for_overrun(Host& host, QpRecord& qp, const CqRecord& cq) {
  // Under the other rules the CQ's event, or the device's, is the only one.
  if (cq.failed) qp.was_sabotaged = true;
  if (host.fail_qp(qp) && (cq.failed || cq.on_overrun == adapter::Overrun::kCqError))
    host.raise(qp, IBV_EVENT_QP_FATAL);
}

void enter_error_state(QpRecord& qp) {
  // The owner may be moving the QP to RESET, which must win.
  for (ibv_qp_state state = qp.state; can_receive(state) && !qp.state.compare_exchange_weak(state, IBV_QPS_ERR);) {
  }
}

void Host::raise(QpRecord& qp, ibv_event_type event) {
  qp.events |= 1U << event;
  call_attention(qp.task);
}

}  // namespace softhca::device
