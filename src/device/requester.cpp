#include "device/requester.h"

#include "device/keys.h"
#include "device/paging.h"

namespace softhca::device {
namespace {

using namespace std::chrono_literals;

constexpr uint8_t kRetryForEver = 7;

// The encoding of min_rnr_timer: from 10 us, doubling every two steps. 0 is the step after 31.
os::Duration rnr_delay(uint8_t code) {
  if (code == 1) return 10us;
  const unsigned step = code % 32 == 0 ? 32 : code % 32;
  return (step % 2 == 0 ? 10us : 15us) * (1 << step / 2);
}

os::Duration ack_timeout(uint8_t code) { return 4096ns * (uint64_t{1} << code); }

ibv_wc_status status_of(Verdict verdict) {
  switch (verdict) {
    case Verdict::kInvalidRequest: return IBV_WC_REM_INV_REQ_ERR;
    case Verdict::kAccessError: return IBV_WC_REM_ACCESS_ERR;
    case Verdict::kOperationError: return IBV_WC_REM_OP_ERR;
    case Verdict::kBadResponse: return IBV_WC_BAD_RESP_ERR;
    case Verdict::kLocalFault: return IBV_WC_LOC_PROT_ERR;
    case Verdict::kTerminated: return IBV_WC_WR_FLUSH_ERR;
    default: return IBV_WC_GENERAL_ERR;
  }
}

}  // namespace

Requester::Requester(Context& context, QpRecord& qp, SendQueue& queue, CompletionQueue& cq,
                     const Progress::Enrolment& task)
    : process_(context.process()),
      profile_(context.profile()),
      qp_(qp),
      queue_(queue),
      cq_(cq.record()),
      task_(task),
      link_(process_.fabric().create_link()) {}

void Requester::reset() {
  link_->abandon();
  attempt_ = {};
  window_change_.reset();
  attributes_ = {};
}

void Requester::run() {
  while (SendWqe* wqe = queue_.oldest()) {
    // Keeps the request's regions registered, and the CQ's ring in place, for one step.
    const Announcement announced = process_.announce();
    const ibv_qp_state state = qp_.state;
    if (state == IBV_QPS_ERR || state == IBV_QPS_SQE) [[unlikely]] {
      link_->abandon();
      window_change_.reset();
      complete(*wqe, IBV_WC_WR_FLUSH_ERR);
      continue;
    }
    const bool may_send = state == IBV_QPS_RTS || (state == IBV_QPS_SQD && attempt_.begun);
    if (!may_send || (qp_.hears_first && !qp_.established) || is_waiting() || !step(*wqe)) return;
  }
}

bool Requester::is_waiting() {
  if (attempt_.not_before == os::Instant{}) return false;
  if (os::Clock::now() < attempt_.not_before) {
    task_.attend_at(attempt_.not_before);
    return true;
  }
  attempt_.not_before = {};
  return false;
}

void Requester::wait(os::Duration duration) {
  attempt_.not_before = os::Clock::now() + duration;
  task_.attend_at(attempt_.not_before);
}

// False if the request has to wait.
bool Requester::step(SendWqe& wqe) {
  attempt_.begun = true;
  std::array<iovec, kMaxSges> spans;  // NOLINT(cppcoreguidelines-pro-type-member-init): gather fills what is used
  auto status = static_cast<ibv_wc_status>(wqe.cqe.status);
  if (status == IBV_WC_SUCCESS && wqe.operation.is_local()) [[unlikely]]
    return change_window(wqe);
  if (status == IBV_WC_SUCCESS) status = attempt_.out_of_retries ? IBV_WC_RETRY_EXC_ERR : gather(wqe, spans.data());
  if (status == IBV_WC_SUCCESS) return on_reply(wqe, transmit(wqe, spans.data()));
  fail(wqe, status);
  return true;
}

bool Requester::change_window(SendWqe& wqe) {
  const bool begins = !window_change_;
  Windows& windows = process_.windows();
  const Membership& members = process_.fabric().members();
  const std::optional<ibv_wc_status> status =
      wqe.operation.opcode == IBV_WR_BIND_MW
          ? windows.bind(qp_, *trailer<WindowBinding>(wqe), window_change_, members)
          : windows.invalidate(qp_, wqe.operation.immediate, window_change_, members);
  // At first it waits for this step's own announcement.
  if (!status) return begins || on_pending();
  window_change_.reset();
  *status == IBV_WC_SUCCESS ? complete(wqe, *status) : fail(wqe, *status);
  return true;
}

Spans Requester::next_piece(const SendWqe& wqe, const iovec* spans) const {
  return {spans, attempt_.offset, std::min(wqe.operation.length - attempt_.offset, kMaxPiece)};
}

ibv_wc_status Requester::gather(SendWqe& wqe, iovec* spans) const {
  iovec* next = spans;
  bool on_demand = false;
  if (wqe.is_inline) spans[0] = {trailer<std::byte>(wqe), wqe.operation.length};
  uint32_t rights = wqe.operation.fetches() ? IBV_ACCESS_LOCAL_WRITE : 0;
  if (wqe.operation.is_read() && profile_.protocol.read_sink_needs_remote_write) rights |= IBV_ACCESS_REMOTE_WRITE;
  for (const ibv_sge& sge : std::span(trailer<ibv_sge>(wqe), wqe.sge_count)) {
    if (sge.length == 0) continue;
    const Access access = check_access(process_.host(), KeyUse::kLocal, qp_.pd, rights, sge);
    if (access.cause == Cause::kOutOfBounds) return profile_.protocol.local_bounds_status;
    if (access.cause != Cause::kNone) return profile_.protocol.bad_lkey_status;
    *next++ = {os::pointer_to(access.place.address), sge.length};
    on_demand = on_demand || access.place.region->is_on_demand();
  }
  bool mapped = true;
  if (on_demand) [[unlikely]] {
    next_piece(wqe, spans).for_each([&](uintptr_t span, size_t length, bool /*is_final*/) {
      mapped = mapped && page_in(span, length, wqe.operation.fetches());
    });
  }
  return mapped ? IBV_WC_SUCCESS : IBV_WC_LOC_PROT_ERR;
}

Reply Requester::transmit(SendWqe& wqe, const iovec* spans) {
  attributes_.envelope.srq_num = wqe.srq_num;
  const Envelope* envelope = &attributes_.envelope;
  if (qp_.type == IBV_QPT_UD) {
    constexpr uint32_t kUseOwnQkey = 1U << 31;
    Envelope& addressed = queue_.destination(wqe);
    addressed.src_qp = envelope->src_qp;
    addressed.qp_type = envelope->qp_type;
    addressed.mtu = envelope->mtu;
    addressed.pkey_valid = envelope->pkey_valid;
    if ((addressed.qkey & kUseOwnQkey) != 0) addressed.qkey = qp_.qkey;
    envelope = &addressed;
  }
  // The link does not carry a packet above its own MTU.
  const ibv_mtu link_mtu = profile_.ports.active_mtu;
  if (envelope->mtu > link_mtu && wqe.operation.length > mtu_bytes(link_mtu)) return {Verdict::kNoAnswer};

  return link_->transmit({*envelope, wqe.operation, attributes_.psn, attempt_.offset, next_piece(wqe, spans)});
}

bool Requester::on_reply(SendWqe& wqe, const Reply& reply) {
  if (reply.verdict == Verdict::kPending) return on_pending();
  attempt_.pending_since = {};
  if (reply.verdict == Verdict::kDone) {
    attempt_.offset += reply.bytes;
    if (attempt_.offset >= wqe.operation.length) succeed(wqe);
  } else if (reply.verdict == Verdict::kUnreachable || reply.verdict == Verdict::kLocalFault) {
    fail(wqe, status_of(reply.verdict));
  } else if (!is_reliable(qp_.type)) {
    // UC and UD hear nothing back.
    succeed(wqe);
  } else if (reply.verdict == Verdict::kNoAnswer) {
    return on_no_answer();
  } else if (reply.verdict == Verdict::kNotReady) {
    return on_not_ready(wqe, reply.rnr_timer);
  } else {
    on_objection(wqe, reply.verdict);
  }
  return true;
}

// The answer is looked for ever less often, so that a stopped responder costs little.
bool Requester::on_pending() {
  const os::Instant now = os::Clock::now();
  if (attempt_.pending_since == os::Instant{}) attempt_.pending_since = now;
  task_.attend_at(now + std::clamp<os::Duration>((now - attempt_.pending_since) / 4, 5us, 20ms));
  return false;
}

bool Requester::on_no_answer() {
  attempt_.offset = 0;
  // A timeout of 0 never expires, so a peer is in time whenever it becomes ready.
  constexpr os::Duration kLookAgain = 50ms;
  attempt_.out_of_retries = attributes_.timeout != 0 && attempt_.retries++ >= attributes_.retry_count;
  wait(attributes_.timeout == 0 ? kLookAgain : ack_timeout(attributes_.timeout));
  return false;
}

bool Requester::on_not_ready(SendWqe& wqe, uint8_t timer) {
  attempt_.retries = 0;
  if (attributes_.rnr_retry != kRetryForEver && attempt_.rnr_retries++ >= attributes_.rnr_retry) {
    fail(wqe, IBV_WC_RNR_RETRY_EXC_ERR);
    return true;
  }
  wait(rnr_delay(timer));
  return false;
}

void Requester::on_objection(SendWqe& wqe, Verdict verdict) {
  Host& host = process_.host();
  const bool is_send = wqe.operation.is_send();
  const bool completed_already = profile_.protocol.completes_before_ack && !wqe.operation.fetches();
  // Without a completion to say why, an event does.
  if ((completed_already || verdict == Verdict::kTerminated) && host.fail_qp(qp_)) {
    host.raise(qp_, is_send ? IBV_EVENT_QP_FATAL : IBV_EVENT_QP_REQ_ERR);
  }
  completed_already ? succeed(wqe) : fail(wqe, status_of(verdict));
}

void Requester::succeed(SendWqe& wqe) {
  attributes_.psn = wqe.operation.psn_after(attributes_.psn, attributes_.envelope.mtu);
  complete(wqe, IBV_WC_SUCCESS);
}

void Requester::fail(SendWqe& wqe, ibv_wc_status status) {
  link_->abandon();
  if (is_reliable(qp_.type)) {
    process_.host().fail_qp(qp_);
  } else {
    // The QP goes on receiving. A peer may have put it in ERR meanwhile, which stands.
    ibv_qp_state state = qp_.state;
    if (state != IBV_QPS_ERR) qp_.state.compare_exchange_strong(state, IBV_QPS_SQE);
  }
  complete(wqe, status);
}

void Requester::complete(SendWqe& wqe, ibv_wc_status status) {
  attempt_ = {};
  queue_.finish_oldest();
  if (!wqe.signalled && status == IBV_WC_SUCCESS) return;
  wqe.cqe.status = status;
  Host& host = process_.host();
  if (add_completion(host, cq_, wqe.cqe, queue_.offset_of(wqe), false) || cq_.survives_overrun()) return;
  fail_for_overrun(host, qp_, cq_);
}

}  // namespace softhca::device
