#include "device/multicast.h"

#include "device/process.h"

namespace softhca::device {
namespace {

// Ethernet has no LIDs, and ignores what a program gives.
uint16_t group_lid(const Context& context, uint16_t lid) {
  constexpr uint16_t kFirst = 0xc000;
  constexpr uint16_t kPermissive = 0xffff;
  require_feature(context.profile().limits.max_mcast_grp != 0, "multicast");
  if (context.profile().ports.link_layer != adapter::LinkLayer::kInfiniBand) return 0;
  os::require(lid >= kFirst && lid != kPermissive, EINVAL);
  return lid;
}

}  // namespace

std::vector<MulticastGroups::Group>::iterator MulticastGroups::find(const Gid& gid) {
  return std::find_if(groups_.begin(), groups_.end(), [&](const Group& group) { return group.gid == gid; });
}

void MulticastGroups::attach(const Context& context, const ibv_qp& qp, const ibv_gid& gid, uint16_t lid) {
  context.check_health();
  Group group{std::bit_cast<Gid>(gid), group_lid(context, lid)};
  os::require(qp.qp_type == IBV_QPT_UD && group.gid.is_multicast(), EINVAL);
  const std::lock_guard lock(mutex_);
  if (const auto known = find(group.gid); known != groups_.end()) return os::require(known->lid == group.lid, EINVAL);
  group.hold = context.adapter().attach(group.gid, qp.qp_num);
  group.hold_on_wire = context.process().fabric().join_group(group.gid, qp.qp_num);
  groups_.push_back(std::move(group));
}

void MulticastGroups::detach(const Context& context, const ibv_gid& gid, uint16_t lid) {
  const uint16_t wanted = group_lid(context, lid);
  const std::lock_guard lock(mutex_);
  const auto known = find(std::bit_cast<Gid>(gid));
  os::require(known != groups_.end() && known->lid == wanted, EINVAL);
  groups_.erase(known);
}

void MulticastGroups::check_none(const Context& context) {
  const std::lock_guard lock(mutex_);
  os::require(groups_.empty() || context.is_closing(), EBUSY);
}

}  // namespace softhca::device
