// What belongs to an adapter and to no one process: multicast groups, XRC domains and XRC targets. Each exists while a
// live process has a hold on it, so a death needs no cleaning up. Holds are taken under the directory's gate, and read
// and given up under no lock.
#pragma once

#include "fabric/local/registry.h"

namespace softhca::fabric {

struct Holding {
  enum class Kind : uint8_t {
    kGroup,      // the key is its GID, and the value the attached QP's number
    kXrcDomain,  // the key is an inode, and the value the domain's number
    kXrcTarget,  // the value is its QP number
  };
  Kind kind;
  uint32_t adapter;
  std::array<uint64_t, 2> key;
  uint32_t value;
  ProcessId holder;
};

// Nothing if that entry is free, or its holder dead.
std::optional<Holding> read_hold(const Registry& registry, uint32_t index);

// The first hold of that kind, from `index` on, that `matches`. Leaves `index` there.
template <class Matches>
std::optional<Holding> find_hold(const Registry& registry, Holding::Kind kind, uint32_t& index, Matches matches) {
  for (; index < registry.shared_objects().holds.used().size(); ++index) {
    const std::optional<Holding> holding = read_hold(registry, index);
    if (holding && holding->kind == kind && matches(*holding)) return holding;
  }
  return std::nullopt;
}

template <class Visit>
void for_each_hold(const Registry& registry, Holding::Kind kind, Visit visit) {
  uint32_t index = 0;
  find_hold(registry, kind, index, [&](const Holding& holding) {
    visit(holding);
    return false;
  });
}

class LocalHold final : public device::Hold {
 public:
  // Throws ENOMEM if the fabric has no room for another.
  LocalHold(const Registry& registry, const Directory::Gate& held, const Holding& holding);
  LocalHold(const LocalHold&) = delete;
  LocalHold& operator=(const LocalHold&) = delete;
  ~LocalHold() override;

  [[nodiscard]] uint32_t number() const override { return record_->value; }

 private:
  HoldRecord* record_;
};

// The holder and the adapter are those of `base`.
std::unique_ptr<device::Hold> hold_group(const Registry& registry, Holding base, const device::Gid& group,
                                         uint32_t qp_num, const adapter::Limits& limits);
std::unique_ptr<device::Hold> hold_xrc_domain(const Registry& registry, Holding base, std::optional<device::Inode> file,
                                              int flags);

}  // namespace softhca::fabric
