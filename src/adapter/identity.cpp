#include "adapter/identity.h"

#include <endian.h>

#include "adapter/text.h"

namespace softhca::adapter {
namespace {

constexpr uint64_t kLinkLocalPrefix = 0xfe80'0000'0000'0000;
constexpr uint64_t kIpv4MappedPrefix = 0x0000'ffff'0000'0000;
// Marks an EUI-64 as locally administered, so that it is no vendor's.
constexpr uint64_t kLocalBit = uint64_t{0x02} << 56;

GidEntry make_gid(uint64_t prefix, uint64_t interface, ibv_gid_type type) {
  GidEntry entry{.type = type};
  entry.gid.global.subnet_prefix = htobe64(prefix);
  entry.gid.global.interface_id = htobe64(interface);
  return entry;
}

uint64_t hash_adapter(std::string_view node, const ResolvedAdapter& adapter) {
  return hash_text(node, adapter.profile_hash);
}

}  // namespace

// From the top: the local bit's byte, 40 bits of hash, the position, then four bits each for the alias and the port.
uint64_t node_guid(std::string_view node, const ResolvedAdapter& adapter) {
  return kLocalBit | (hash_adapter(node, adapter) >> 24 << 16) | (uint64_t{adapter.position & 0xffU} << 8);
}

uint64_t port_guid(std::string_view node, const ResolvedAdapter& adapter, uint32_t port) {
  return node_guid(node, adapter) | port;
}

uint32_t port_ipv4(std::string_view node, const ResolvedAdapter& adapter, uint32_t port) {
  // Keeps clear of 127.0.x.x, which the machine's own services use, and of the broadcast address.
  constexpr uint32_t kFirst = 0x7f01'0000;
  constexpr uint32_t kCount = 0x00fe'0000;
  return kFirst + (hash_adapter(node, adapter) % kCount + uint64_t{adapter.position} * 2 + port) % kCount;
}

uint32_t populated_gids(const Ports& ports) {
  switch (ports.gid_rule) {
    case GidRule::kPortGuids: return 1 + ports.alias_guids;
    case GidRule::kRoceV2: return 2;
    case GidRule::kRoceV1V2: return 4;
    case GidRule::kMac: break;
  }
  return 1;
}

std::vector<GidEntry> gid_table(std::string_view node, const ResolvedAdapter& adapter, uint32_t port) {
  const uint64_t guid = port_guid(node, adapter, port);
  const uint32_t address = port_ipv4(node, adapter, port);
  const auto link_local = [&](ibv_gid_type type) { return make_gid(kLinkLocalPrefix, guid, type); };
  const auto ipv4 = [&](ibv_gid_type type) { return make_gid(0, kIpv4MappedPrefix | address, type); };

  switch (adapter.profile.ports.gid_rule) {
    case GidRule::kRoceV2: return {link_local(IBV_GID_TYPE_ROCE_V2), ipv4(IBV_GID_TYPE_ROCE_V2)};
    case GidRule::kRoceV1V2:
      return {link_local(IBV_GID_TYPE_ROCE_V1), link_local(IBV_GID_TYPE_ROCE_V2), ipv4(IBV_GID_TYPE_ROCE_V1),
              ipv4(IBV_GID_TYPE_ROCE_V2)};
    case GidRule::kMac: return {make_gid(kLocalBit | uint64_t{address} << 16, 0, IBV_GID_TYPE_IB)};
    case GidRule::kPortGuids: break;
  }
  std::vector<GidEntry> table;
  for (uint64_t alias = 0; alias < populated_gids(adapter.profile.ports); ++alias) {
    table.push_back(make_gid(kLinkLocalPrefix, guid | alias << 4, IBV_GID_TYPE_IB));
  }
  return table;
}

}  // namespace softhca::adapter
