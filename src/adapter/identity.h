// GUIDs and GIDs. They are derived, not assigned, so that every process computes the same ones.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "adapter/selection.h"

namespace softhca::adapter {

// In host byte order. Ports count from 1. Each is distinct, but for a collision of 40-bit hashes.
uint64_t node_guid(std::string_view node, const ResolvedAdapter& adapter);
uint64_t port_guid(std::string_view node, const ResolvedAdapter& adapter, uint32_t port);

// The address behind an Ethernet port's IPv4 GIDs, in host byte order: one of 127.0.0.0/8, so that it is local to
// this machine. Only 24 bits tell ports apart.
uint32_t port_ipv4(std::string_view node, const ResolvedAdapter& adapter, uint32_t port);

struct GidEntry {
  ibv_gid gid{};
  ibv_gid_type type = IBV_GID_TYPE_IB;
};

inline constexpr uint32_t kMaxPopulatedGids = 8;

uint32_t populated_gids(const Ports& ports);

// The populated entries, from index 0. The rest of gid_tbl_len are empty.
std::vector<GidEntry> gid_table(std::string_view node, const ResolvedAdapter& adapter, uint32_t port);

}  // namespace softhca::adapter
