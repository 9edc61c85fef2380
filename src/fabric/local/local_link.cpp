#include "fabric/local/local_link.h"

#include "device/announcement.h"

namespace softhca::fabric {

using device::Reply;
using device::Verdict;

LocalLink::~LocalLink() {
  forget_target();
  peers_.forget_the_dead();
}

void LocalLink::forget_target() {
  const os::CancellationBlock uncancellable;
  outbox_.withdraw();
  target_ = {};
}

Verdict LocalLink::resolve(uint32_t qp_num) {
  const QpOwner owner = registry_.find_qp(qp_num);
  if (owner.process == 0 || !registry_.is_alive(owner.process)) {
    forget_target();
    peers_.forget_the_dead();
    return Verdict::kNoAnswer;
  }
  if (owner.process != target_.process) {
    forget_target();
    const bool is_own = owner.process == agent_.id;
    if (!is_own) target_.peer = peers_.find(owner.process);
    target_.host = is_own ? &own_ : target_.peer.get();
    if (target_.host == nullptr) return Verdict::kPending;
    target_.process = owner.process;
  }
  target_.qp = target_.host->find(target_.host->header().qps, owner.index);
  target_.qp_num = qp_num;
  target_.index = owner.index;
  return target_.qp != nullptr ? Verdict::kDone : Verdict::kNoAnswer;
}

void LocalLink::prepare(uint32_t dest_qp) {
  try {
    resolve(dest_qp);
  } catch (const std::exception&) {
    // The first request tries again, and has a completion to fail with.
    forget_target();
  }
}

device::PortId LocalLink::target_port() const {
  const auto& ports = target_.host->header().ports;
  return ports[target_.qp->port % ports.size()].id;
}

Reply LocalLink::transmit(const device::Request& request) {
  const Reply reply = send(request);
  if (reply.verdict == Verdict::kDone) {
    meter_.count(request.envelope.port, target_port(), request, reply.bytes);
  } else if (reply.verdict != Verdict::kPending) {
    meter_.count(request.envelope.port, 0, request, request.data.length);
  }
  return reply;
}

Reply LocalLink::send(const device::Request& request) {
  try {
    if (outbox_.is_waiting()) [[unlikely]] {
      // In this order: a peer may answer and then exit.
      const bool alive = registry_.is_alive(target_.process);
      const Reply reply = outbox_.collect(request);
      if (alive || reply.verdict != Verdict::kPending) return reply;
      outbox_.withdraw();
    }
    const uint32_t qp_num = request.envelope.dest_qp;
    const bool known = target_.qp != nullptr && target_.qp_num == qp_num && registry_.is_alive(target_.process) &&
                       target_.qp->qp_num.load(std::memory_order_relaxed) == qp_num;
    if (const Verdict found = known ? Verdict::kDone : resolve(qp_num); found != Verdict::kDone) return {found};
    return deliver(request);
  } catch (const std::exception&) {
    // Out of address space for the peer's segment, or that is damaged.
    forget_target();
    return {Verdict::kUnreachable};
  }
}

Reply LocalLink::deliver(const device::Request& request) {
  {
    const device::Announcement announced(target_.host->header(), agent_.id, device::Subject::qp(target_.index),
                                         registry_);
    if (!announced) return {Verdict::kPending};
    if (target_.qp->qp_num != target_.qp_num) return {Verdict::kNoAnswer};
    const Reply reply = device::respond(*target_.host, *target_.qp, request, agent_);
    if (reply.verdict != Verdict::kUnreachable) return reply;
  }
  outbox_.post(*target_.peer, target_.index, request, agent_);
  return {Verdict::kPending};
}

}  // namespace softhca::fabric
