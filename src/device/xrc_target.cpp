#include "device/xrc_target.h"

#include "device/qp_transition.h"
#include "device/responder.h"

namespace softhca::device {

XrcTarget::XrcTarget(Context& owner, XrcDomain& domain, std::optional<uint32_t> number, void* user_context)
    : ibv_qp{.context = &owner.context, .qp_context = user_context, .qp_type = IBV_QPT_XRC_RECV},
      Object(owner),
      domain_(owner, &domain),
      charge_(number ? Charge(owner) : Charge(owner, Resource::kQp)),
      hold_(owner.adapter().open_xrc_target(domain.number(), number)),
      record_(hold_->record()) {
  handle = qp_num = hold_->number();
  state = record_.qp.state;
  std::copy(record_.events_raised.begin(), record_.events_raised.end(), events_seen_.begin());
}

void XrcTarget::modify(const ibv_qp_attr& wanted, int mask) {
  owner().check_health();
  const std::lock_guard lock(record_.modifying);
  QpRecord& qp = record_.qp;
  ibv_qp_attr next{};
  ibv_qp_state from{};
  do {
    from = record_.attributes.qp_state = qp.state;
    next = apply_transition(owner(), qp_type, record_.attributes, wanted, mask);
    Envelope envelope{};
    address_envelope(owner(), envelope, qp_type, next, mask);
    tell_responder(owner(), qp, envelope, next, mask);
    if ((mask & IBV_QP_PORT) != 0) record_.port.take_addresses(owner().port(next.port_num));
  } while (!qp.state.move(from, next.qp_state));
  record_.attributes = next;
  if ((mask & IBV_QP_STATE) != 0) state = next.qp_state;

  if (next.qp_state == IBV_QPS_RESET || next.qp_state == IBV_QPS_ERR) stop_responding();
  if (next.qp_state == IBV_QPS_RESET) qp.forget_connection();
  // It has no requests to drain.
  if (from == IBV_QPS_RTS && next.qp_state == IBV_QPS_SQD && next.en_sqd_async_notify != 0) {
    qp.events |= 1U << IBV_EVENT_SQ_DRAINED;
    hold_->publish_events();
  }
}

void XrcTarget::stop_responding() {
  const Agent agent = owner().process().agent();
  evict_announcer(record_.responder, agent);
  // A responder can name its SRQ only within its generation, so one that may still copy is announced where that is.
  record_.qp.begin_generation();
  record_.parked_srq.begin(record_.qp.state.generation());
  const uint32_t parked = record_.qp.parked_receive.exchange(0);
  owner().process().fabric().create_link()->visit(record_.parked_srq, [&](Host& host, QpRecord& entrance) {
    await_announcers_of_others(host.header(), Subject::qp(entrance.index), agent);
    if (parked != 0) flush_parked(host, entrance, parked, qp_num, agent);
  });
}

void XrcTarget::query(ibv_qp_attr& attributes, int mask, ibv_qp_init_attr& creation) {
  owner().check_health();
  const std::lock_guard lock(record_.modifying);
  attributes = record_.attributes;
  attributes.qp_state = attributes.cur_qp_state = record_.qp.state;
  if (attributes.qp_state != IBV_QPS_RESET) attributes.rq_psn = record_.qp.expected_psn;
  if ((mask & IBV_QP_STATE) != 0) state = attributes.qp_state;
  creation = {.qp_context = qp_context, .qp_type = qp_type};
}

void XrcTarget::on_xrc_event() {
  if (is_shut_) return;
  // Read backwards, so that no event is seen without those that were raised before it.
  auto raised = events_seen_;
  std::for_each(kQpEventOrder.rbegin(), kQpEventOrder.rend(),
                [&](ibv_event_type event) { raised[event] = record_.events_raised[event]; });
  for (const ibv_event_type event : kQpEventOrder) {
    for (; events_seen_[event] != raised[event]; ++events_seen_[event]) {
      owner().events().raise(this, {.element = {.qp = this}, .event_type = event});
    }
  }
}

void XrcTarget::shut() {
  {
    const auto paused = owner().process().progress().pause();
    is_shut_ = true;
  }
  if (!hold_->leave_unless_last()) stop_responding();
  retract_events(mutex, cond, events_completed);
}

}  // namespace softhca::device
