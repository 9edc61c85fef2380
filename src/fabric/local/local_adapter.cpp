#include "fabric/local/local_adapter.h"

#include <sys/sysinfo.h>

#include "adapter/registration.h"

namespace softhca::fabric {
namespace {

// The slot that the adapter lives in, or else a free one. The search starts from the GUID, so that an adapter's LIDs
// are as a rule the same from one run to the next.
uint32_t find_slot(const Registry& registry, const std::vector<bool>& live, uint64_t guid) {
  for (uint32_t slot = 0; slot < kMaxLiveAdapters; ++slot) {
    if (live[slot] && registry.adapter(slot).guid == guid) return slot;
  }
  for (uint32_t i = 0; i < kMaxLiveAdapters; ++i) {
    if (const uint32_t slot = (guid % (kMaxLiveAdapters - 1) + i) % kMaxLiveAdapters; !live[slot]) return slot;
  }
  throw os::SetupError(ENOSPC, registry.directory().path() + " has as many adapters as a fabric takes");
}

}  // namespace

uint64_t total_held(const Registry& registry, uint32_t adapter_slot, device::Resource resource) {
  uint64_t total = 0;
  registry.for_each_holder(adapter_slot, [&](ProcessId /*holder*/, const Binding& binding) {
    total += binding.held[static_cast<size_t>(resource)];
  });
  return total;
}

std::vector<bool> live_adapters(const Registry& registry) {
  std::vector<bool> live(kMaxLiveAdapters);
  registry.for_each_member([&](ProcessId /*process*/, const Member& member) {
    for (const Binding& binding : member.bindings) {
      if (const uint32_t slot = binding.adapter - 1; slot < kMaxLiveAdapters) live[slot] = true;
    }
  });
  return live;
}

LocalAdapter::LocalAdapter(Registry& registry, MemberSocket& socket, ProcessId self, uint32_t position,
                           const adapter::ResolvedAdapter& model, const std::string& node)
    : registry_(registry),
      socket_(socket),
      self_(self),
      binding_(registry.member(self).bindings.at(position)),
      limits_(model.profile.limits) {
  // Two processes must not both bring one adapter to life.
  const Directory::Gate gate(registry.directory());
  const uint64_t guid = adapter::node_guid(node, model);
  const std::vector<bool> live = live_adapters(registry);
  slot_ = find_slot(registry, live, guid);
  if (!live[slot_]) bring_to_life(guid, model, node);
  tables_ = AdapterTables::open(registry, slot_);
  for (std::atomic<uint32_t>& held : binding_.held) held = 0;
  binding_.adapter = slot_ + 1;
  std::atomic<uint32_t>& count = registry.member(self).binding_count;
  count = std::max(count.load(), position + 1);
}

void LocalAdapter::bring_to_life(uint64_t guid, const adapter::ResolvedAdapter& model, const std::string& node) {
  const adapter::Profile& profile = model.profile;
  const adapter::Limits& limits = profile.limits;
  AdapterRecord& record = registry_.adapter(slot_);
  record.guid = guid;
  ++record.lives;
  record.has_lids = profile.ports.link_layer == adapter::LinkLayer::kInfiniBand;
  record.failed = false;
  for (PortOutages& outages : record.outages) {
    for (std::atomic<os::Instant>& until : outages.until) until = os::Instant{};
    outages.times_down = 0;
  }
  for (PortTotals& totals : record.totals) {
    totals.sent.bytes = totals.sent.packets = totals.received.bytes = totals.received.packets = 0;
  }
  record.name = adapter::fixed_text(model.device_name);
  record.model = profile.model;
  record.node = adapter::fixed_text(node);
  // In the order of device::Resource.
  record.limits = {limits.max_pd,  adapter::region_capacity(profile),
                   limits.max_cq,  limits.max_qp,
                   limits.max_srq, limits.max_ah,
                   limits.max_mw,  limits.max_dm_size};
  const uint64_t ram = get_phys_pages() * os::page_size();
  AdapterTables::create(registry_, slot_,
                        {adapter::translation_shape(profile, ram), adapter::receive_pool_shape(profile)});
}

// Takes first and counts afterwards, so that two processes cannot both get the last one.
bool LocalAdapter::take(device::Resource resource, uint32_t amount) {
  const auto kind = static_cast<size_t>(resource);
  binding_.held[kind] += amount;
  if (total_held(registry_, slot_, resource) <= registry_.adapter(slot_).limits[kind]) return true;
  binding_.held[kind] -= amount;
  return false;
}

device::Usage LocalAdapter::usage(device::Resource resource) {
  const auto kind = static_cast<size_t>(resource);
  device::Usage usage{registry_.adapter(slot_).limits[kind]};
  registry_.for_each_holder(slot_, [&](ProcessId holder, const Binding& binding) {
    usage.used += usage.holders.emplace_back(holder, binding.held[kind]).second;
  });
  return usage;
}

void LocalAdapter::interrupt(uint32_t port, device::Outage outage, os::Instant until) {
  PortOutages& outages = registry_.adapter(slot_).outages.at(port - 1);
  registry_.has_had_outage() = true;
  const os::Instant now = os::Clock::now();
  const bool was_out = outages.until[static_cast<size_t>(outage)].exchange(until) > now;
  if (outage != device::Outage::kLinkDown) return;
  if (!was_out && until > now) ++outages.times_down;
  wake_holders();
}

device::LinkState LocalAdapter::link_state(uint32_t port) const {
  const PortOutages& outages = registry_.adapter(slot_).outages.at(port - 1);
  return {outages.times_down, outages.until[static_cast<size_t>(device::Outage::kLinkDown)]};
}

void LocalAdapter::fail() {
  registry_.adapter(slot_).failed = true;
  wake_holders();
}

void LocalAdapter::wake_holders() {
  registry_.for_each_holder(slot_, [&](ProcessId holder, const Binding& /*binding*/) { socket_.wake(holder); });
}

}  // namespace softhca::fabric
