#include "fabric/local/holds.h"

#include <fcntl.h>

#include <set>

namespace softhca::fabric {
namespace {

HoldRecord& free_hold(const Registry& registry) {
  auto& pool = registry.shared_objects().holds;
  for (uint32_t index = 0; index < pool.used().size() || registry.extend(pool); ++index) {
    const ProcessId holder = pool.entries[index].state.load().holder;
    if (holder == 0 || registry.is_gone(holder)) return pool.entries[index];
  }
  os::fail(ENOMEM);
}

}  // namespace

std::optional<Holding> read_hold(const Registry& registry, uint32_t index) {
  const std::span holds = registry.shared_objects().holds.used();
  if (index >= holds.size()) return std::nullopt;
  const HoldRecord& record = holds[index];
  const HoldRecord::State state = record.state;
  if (state.holder == 0 || !registry.is_alive(state.holder)) return std::nullopt;
  const Holding holding{static_cast<Holding::Kind>(uint8_t{record.kind}),
                        record.adapter,
                        {record.key[0], record.key[1]},
                        record.value,
                        state.holder};
  // An exchange that changes nothing, and so comes after the loads: the entry may have been taken anew meanwhile.
  HoldRecord::State again = state;
  return holds[index].state.compare_exchange_strong(again, state) ? std::optional(holding) : std::nullopt;
}

LocalHold::LocalHold(const Registry& registry, const Directory::Gate& /*held*/, const Holding& holding)
    : record_(&free_hold(registry)) {
  // An exchange, so that a reader of the old hold has either finished or will see that it is gone.
  const uint32_t uses = record_->state.load().uses + 1;
  record_->state.exchange({0, uses});
  record_->kind = static_cast<uint8_t>(holding.kind);
  record_->adapter = holding.adapter;
  record_->key[0] = holding.key[0];
  record_->key[1] = holding.key[1];
  record_->value = holding.value;
  record_->state = {holding.holder, uses};
}

LocalHold::~LocalHold() { record_->state = {0, record_->state.load().uses}; }

std::unique_ptr<device::Hold> hold_group(const Registry& registry, Holding base, const device::Gid& group,
                                         uint32_t qp_num, const adapter::Limits& limits) {
  const Holding wanted{Holding::Kind::kGroup, base.adapter, {group.prefix, group.interface}, qp_num, base.holder};
  const Directory::Gate gate(registry.directory());
  std::set groups{wanted.key};
  uint32_t members = 1;
  for_each_hold(registry, wanted.kind, [&](const Holding& other) {
    if (other.adapter != wanted.adapter) return;
    groups.insert(other.key);
    members += other.key == wanted.key ? 1 : 0;
  });
  os::require(groups.size() <= limits.max_mcast_grp && members <= limits.max_mcast_qp_attach, ENOMEM);
  return std::make_unique<LocalHold>(registry, gate, wanted);
}

std::unique_ptr<device::Hold> hold_xrc_domain(const Registry& registry, Holding base, std::optional<device::Inode> file,
                                              int flags) {
  Holding wanted{Holding::Kind::kXrcDomain, base.adapter, {}, 0, base.holder};
  const Directory::Gate gate(registry.directory());
  if (file) {
    wanted.key = {file->device, file->number};
    for_each_hold(registry, wanted.kind, [&](const Holding& other) {
      if (other.adapter == wanted.adapter && other.key == wanted.key) wanted.value = other.value;
    });
  }
  if (wanted.value == 0) {
    os::require((flags & O_CREAT) != 0, EAGAIN);
    wanted.value = ++registry.shared_objects().xrc_domains;
  } else {
    os::require((flags & O_EXCL) == 0, EINVAL);
  }
  return std::make_unique<LocalHold>(registry, gate, wanted);
}

}  // namespace softhca::fabric
