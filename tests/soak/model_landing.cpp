// When the bytes of a small SEND reach their buffer.

#include "soak/model.h"

namespace softhca::test {
namespace {

constexpr uint32_t kInlineScatterBytes = 64;

}  // namespace

bool Model::waits_for_poll(const Qp& qp, const Work& work, std::span<const Span> written) const {
  const QpPlan& target = qps[work.target].plan;
  // Storing them at once is the owner's simplest way to keep a connection's order.
  const bool is_run_by_owner = target.site == qp.plan.site || crosses_wire(qp, work);
  return written.size() == 1 && written[0].length <= kInlineScatterBytes &&
         (target.type == IBV_QPT_UD || !is_run_by_owner) &&
         hosts[target.site].memory.is_undisturbed(*pin_for(target.site, written[0].key));
}

void Model::land(Completion& completion) {
  if (!completion.carried) return;
  const Carried carried = *std::exchange(completion.carried, std::nullopt);
  MemoryModel& memory = hosts[qps[completion.qp].plan.site].memory;
  if (!carried.left_holding) return memory.write(*carried.pin, carried.span, carried.bytes);

  if (!memory.is_in_place(*carried.pin, carried.span) || !memory.permits(carried.span, kReadWrite)) return;
  const Bytes& before = *carried.left_holding;
  const Bytes now = memory.load(carried.span);
  for (size_t i = 0; i < carried.span.length; ++i) {
    if ((before.undefined[i] | now.undefined[i]) == 0 && before.values[i] != now.values[i]) return;
  }
  // A store over undefined bytes may by chance have changed none.
  memory.store(carried.span, before.undefined == now.undefined ? carried.bytes : Bytes::unknown(carried.span.length));
}

void Model::land_before_access(size_t slot, bool is_certain) {
  Host& host = hosts[qps[slot].plan.site];
  for (Completion& completion : host.cqs[qps[slot].plan.recv_cq].unpolled) {
    // Only its poll writes a buffer that has been deregistered.
    if (completion.qp != slot || !completion.carried || completion.carried->left_holding) continue;
    const Carried& carried = *completion.carried;
    is_certain ? land(completion) : host.memory.write(*carried.pin, carried.span, Bytes::unknown(carried.span.length));
  }
}

bool Model::has_held_bytes(size_t slot) const {
  const QpPlan& plan = qps[slot].plan;
  const Host& host = hosts[plan.site];
  for (const Completion& completion : host.cqs[plan.recv_cq].unpolled) {
    const std::optional<Carried>& carried = completion.carried;
    if (completion.qp == slot && carried && (carried->may_be_held || !host.memory.is_undisturbed(*carried->pin)))
      return true;
  }
  return false;
}

void Model::hold_carried(size_t site) {
  for (Cq& cq : hosts[site].cqs) {
    for (Completion& completion : cq.unpolled) {
      if (completion.carried) completion.carried->may_be_held = true;
    }
  }
}

std::vector<Span> Model::deregister(size_t site, size_t slot) {
  Host& host = hosts[site];
  host.regions[slot].reset();
  const std::shared_ptr<MemoryModel::Pin> pin = std::exchange(host.pins.at(slot), nullptr);
  hold_carried(site);
  std::vector<Span> returned;
  for (Cq& cq : host.cqs) {
    for (Completion& completion : cq.unpolled) {
      std::optional<Carried>& carried = completion.carried;
      if (!carried || carried->pin != pin) continue;
      returned.push_back(carried->span);
      if (host.memory.is_in_place(*pin, carried->span) && host.memory.permits(carried->span, PROT_READ)) {
        carried->pin = host.memory.pin(carried->span);
        carried->left_holding = host.memory.load(carried->span);
      } else {
        carried.reset();
      }
    }
  }
  return returned;
}

}  // namespace softhca::test
