#include "fabric/local/xrc_targets.h"

#include "device/announcement.h"

namespace softhca::fabric {
namespace {

constexpr auto kTargetKind = Holding::Kind::kXrcTarget;
constexpr uint32_t kMaxTargets = std::tuple_size_v<decltype(SharedObjects::xrc_targets.entries)>;
constexpr uint32_t kFirstTargetNumber = 0x800000;
// Each entry goes through so many numbers, so that one which a peer remembers is not soon another target's.
constexpr uint32_t kNumbersPerTarget = 512;

}  // namespace

class XrcTargets::Handle final : public device::XrcTargetHold {
 public:
  Handle(XrcTargets& targets, const Directory::Gate& gate, const Holding& holding)
      : targets_(targets),
        entry_(targets.registry_.shared_objects().xrc_targets.entries[holding.value % kMaxTargets]),
        number_(holding.value),
        hold_(std::in_place, targets.registry_, gate, holding) {}

  [[nodiscard]] uint32_t number() const override { return number_; }
  [[nodiscard]] device::XrcTargetRecord& record() const override { return entry_.record; }
  void publish_events() override { targets_.publish_events(entry_); }

  bool leave_unless_last() override {
    // Of two that leave at once, one must find itself the last.
    const Directory::Gate gate(targets_.registry_.directory());
    uint32_t holds = 0;
    for_each_hold(targets_.registry_, kTargetKind, [&](const Holding& one) { holds += one.value == number_ ? 1 : 0; });
    if (holds > 1) {
      hold_.reset();
    } else {
      entry_.record.qp.qp_num = 0;
    }
    return !hold_;
  }

 private:
  XrcTargets& targets_;
  XrcTargetEntry& entry_;
  uint32_t number_;
  std::optional<LocalHold> hold_;
};

XrcTargetEntry* XrcTargets::find(uint32_t qp_num) const {
  const std::span entries = registry_.shared_objects().xrc_targets.used();
  if (qp_num < kFirstTargetNumber || qp_num % kMaxTargets >= entries.size()) return nullptr;
  XrcTargetEntry& entry = entries[qp_num % kMaxTargets];
  if (entry.record.qp.qp_num != qp_num) return nullptr;
  const auto holds_it = [&](const Holding& holding) { return holding.kind == kTargetKind && holding.value == qp_num; };
  if (const std::optional<Holding> last = read_hold(registry_, entry.hold); last && holds_it(*last)) return &entry;
  uint32_t index = 0;
  if (!find_hold(registry_, kTargetKind, index, holds_it)) return nullptr;
  entry.hold = index;
  return &entry;
}

// Under the gate. Returns the number.
uint32_t XrcTargets::create(const Holding& base, uint32_t domain) {
  auto& pool = registry_.shared_objects().xrc_targets;
  std::vector<bool> held(kMaxTargets);
  for_each_hold(registry_, kTargetKind, [&](const Holding& holding) { held[holding.value % kMaxTargets] = true; });
  for (uint32_t index = 0; index < pool.used().size() || registry_.extend(pool); ++index) {
    if (held[index]) continue;
    XrcTargetEntry& entry = pool.entries[index];
    device::XrcTargetRecord& record = entry.record;
    // Its last holder may have died, and left it to a responder that is still at work.
    record.qp.qp_num = 0;
    const device::Announcement alone(record.responder, base.holder, registry_);
    if (!alone) continue;
    new (&record.qp) device::QpRecord{};
    record.qp.type = IBV_QPT_XRC_RECV;
    record.qp.xrc_domain = domain;
    record.attributes = {};
    record.modifying.initialise();
    entry.adapter = base.adapter;
    return record.qp.qp_num = kFirstTargetNumber + entry.uses++ % kNumbersPerTarget * kMaxTargets + index;
  }
  os::fail(ENOMEM);
}

std::unique_ptr<device::XrcTargetHold> XrcTargets::open(Holding base, uint32_t domain, std::optional<uint32_t> qp_num) {
  const Directory::Gate gate(registry_.directory());
  if (qp_num) {
    const XrcTargetEntry* entry = find(*qp_num);
    os::require(entry != nullptr && entry->record.qp.xrc_domain == domain, EINVAL);
  }
  const uint32_t number = qp_num ? *qp_num : create(base, domain);
  return std::make_unique<Handle>(*this, gate, Holding{kTargetKind, base.adapter, {}, number, base.holder});
}

device::Reply XrcTargets::respond(device::Host& host, device::QpRecord* srq, const device::Request& request,
                                  const device::Agent& agent) {
  const uint32_t qp_num = request.envelope.dest_qp;
  XrcTargetEntry* entry = find(qp_num);
  if (entry == nullptr) return {.verdict = device::Verdict::kNoAnswer, .cause = device::Cause::kNoSuchQp};
  const device::Announcement announced(entry->record.responder, agent.id, registry_);
  if (!announced) return {device::Verdict::kPending};
  if (entry->record.qp.qp_num != qp_num) return {device::Verdict::kNoAnswer};
  const device::Reply reply = device::respond(host, entry->record, srq, request, agent);
  if (entry->record.qp.events != 0) publish_events(*entry);
  return reply;
}

void XrcTargets::publish_events(XrcTargetEntry& entry) {
  device::XrcTargetRecord& record = entry.record;
  const uint32_t events = record.qp.events.exchange(0);
  for (const ibv_event_type event : device::kQpEventOrder) record.events_raised.at(event) += events >> event & 1;
  ++registry_.adapter(entry.adapter).xrc_events;
  for_each_hold(registry_, kTargetKind, [&](const Holding& holding) {
    if (holding.value == record.qp.qp_num) socket_.wake(holding.holder);
  });
}

}  // namespace softhca::fabric
