#include "cm/ports.h"

#include <bitset>

namespace softhca::cm {
namespace {

bool has_port(const Claim::Terms& terms, uint16_t space, uint16_t port) {
  return terms.address.port == port && terms.space == space && terms.kind != Claim::Kind::kAddress;
}

bool hears(const Claim::Terms& listener, const adapter::IpAddress& address) {
  const adapter::IpAddress& bound = listener.address.ip;
  if (!bound.is_wildcard()) return bound == address;
  return bound.is_ipv4() == address.is_ipv4() || !listener.one_family;
}

}  // namespace

// Under the mutex, as are the other private functions.
template <class Matches>
const Claim* Ports::find(Matches matches) const {
  for (const Claim& claim : registry_.claims().pool.used()) {
    if (claim.holder != 0 && matches(claim) && registry_.is_alive(claim.holder)) return &claim;
  }
  return nullptr;
}

HeldClaim Ports::take(Claim::Terms terms) {
  auto& pool = registry_.claims().pool;
  for (uint32_t index = 0; index < pool.used().size() || registry_.extend(pool); ++index) {
    Claim& claim = pool.entries[index];
    if (const device::ProcessId holder = claim.holder; holder != 0 && !registry_.is_gone(holder)) continue;
    claim.terms = terms;
    claim.terms.node = node_;
    claim.holder = self_;
    return HeldClaim(&claim);
  }
  os::fail(ENOMEM);
}

HeldClaim Ports::claim_address(const adapter::IpAddress& address, const Terminus& terminus) {
  const std::lock_guard lock(registry_.claims().mutex);
  const Claim* other = find([&](const Claim& claim) {
    return claim.terms.kind == Claim::Kind::kAddress && claim.terms.address.ip == address && claim.terms.node != node_;
  });
  if (other != nullptr) {
    const std::string node(other->terms.node.data(), strnlen(other->terms.node.data(), node_.size()));
    throw os::SetupError(EADDRINUSE, "node " + node + " has the address " + address.text() +
                                         " already; give this node another with --address");
  }
  return take({.kind = Claim::Kind::kAddress, .address = {address}, .terminus = terminus});
}

std::optional<Claim::Terms> Ports::find_address(const adapter::IpAddress& address) const {
  const std::lock_guard lock(registry_.claims().mutex);
  const Claim* found = find([&](const Claim& claim) {
    return claim.terms.kind == Claim::Kind::kAddress && claim.terms.address.ip == address;
  });
  return found == nullptr ? std::nullopt : std::optional(found->terms);
}

// Unused on every node, since nodes share the machine's own addresses. The range is Linux's default.
uint16_t Ports::unused_port(uint16_t space) {
  constexpr uint32_t kFirst = 32768;
  constexpr uint32_t kCount = 61000 - kFirst;
  std::bitset<UINT16_MAX + 1> used;
  for (const Claim& claim : registry_.claims().pool.used()) {
    if (claim.holder != 0 && claim.terms.space == space && registry_.is_alive(claim.holder))
      used.set(claim.terms.address.port);
  }
  for (uint32_t tries = 0; tries < kCount; ++tries) {
    if (const uint32_t port = kFirst + registry_.claims().next_port++ % kCount; !used[port]) return port;
  }
  os::fail(EADDRNOTAVAIL);
}

void Ports::check_free(const Claim::Terms& wanted, const Claim* own) const {
  const adapter::IpAddress& ip = wanted.address.ip;
  const Claim* rival = find([&](const Claim& claim) {
    const Claim::Terms& held = claim.terms;
    if (!has_port(held, wanted.space, wanted.address.port) || held.node != node_ || &claim == own) return false;
    if (wanted.reusable && held.reusable) return false;
    if (wanted.one_family && held.one_family && ip.is_ipv4() != held.address.ip.is_ipv4()) return false;
    return ip.is_wildcard() || held.address.ip.is_wildcard() || ip == held.address.ip;
  });
  if (rival != nullptr)
    os::fail(ip.is_wildcard() || rival->terms.address.ip.is_wildcard() ? EADDRNOTAVAIL : EADDRINUSE);
}

HeldClaim Ports::bind(Claim::Terms terms) {
  const std::lock_guard lock(registry_.claims().mutex);
  if (terms.address.port == 0) {
    terms.address.port = unused_port(terms.space);
  } else {
    os::require(terms.address.port >= IPPORT_RESERVED || geteuid() == 0, EACCES);
    check_free(terms, nullptr);
  }
  return take(terms);
}

void Ports::amend(Claim& claim, bool reusable, bool one_family) {
  const std::lock_guard lock(registry_.claims().mutex);
  claim.terms.reusable = reusable;
  claim.terms.one_family = one_family;
}

// A listener shares its port with nobody, whatever it asked for.
void Ports::listen(Claim& claim) {
  const std::lock_guard lock(registry_.claims().mutex);
  Claim::Terms terms = claim.terms;
  terms.reusable = false;
  terms.kind = Claim::Kind::kListening;
  check_free(terms, &claim);
  claim.terms = terms;
}

bool Ports::has(Claim::Kind kind, const adapter::Text& node, uint16_t space, uint16_t port) const {
  const std::lock_guard lock(registry_.claims().mutex);
  return find([&](const Claim& claim) {
           return has_port(claim.terms, space, port) && claim.terms.kind == kind && claim.terms.node == node;
         }) != nullptr;
}

std::optional<Ports::Listener> Ports::find_listener(const adapter::Text& node, bool or_elsewhere, uint16_t space,
                                                    const SocketAddress& destination) const {
  const auto listens = [&](const Claim& claim) {
    return has_port(claim.terms, space, destination.port) && claim.terms.kind == Claim::Kind::kListening &&
           hears(claim.terms, destination.ip);
  };
  const std::lock_guard lock(registry_.claims().mutex);
  const Claim* found = find([&](const Claim& claim) { return listens(claim) && claim.terms.node == node; });
  if (found == nullptr && or_elsewhere) found = find(listens);
  if (found == nullptr) return std::nullopt;
  return Listener{found->holder, found->terms.serial};
}

}  // namespace softhca::cm
