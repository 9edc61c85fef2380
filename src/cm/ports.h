// Who may have which address and port, by Linux's rules. Each node has port spaces of its own.
#pragma once

#include <memory>
#include <optional>

#include "cm/message.h"
#include "fabric/local/registry.h"

namespace softhca::cm {

using fabric::Claim;

struct Unclaim {
  void operator()(Claim* claim) const { claim->holder = 0; }
};
using HeldClaim = std::unique_ptr<Claim, Unclaim>;

class Ports {
 public:
  Ports(const fabric::Registry& registry, device::ProcessId self, std::string_view node)
      : registry_(registry), self_(self), node_(adapter::fixed_text(node)) {}

  [[nodiscard]] const adapter::Text& node() const { return node_; }

  // Throws os::SetupError if another node has it.
  HeldClaim claim_address(const adapter::IpAddress& address, const Terminus& terminus);
  [[nodiscard]] std::optional<Claim::Terms> find_address(const adapter::IpAddress& address) const;

  // Port 0 asks for any. These two throw as their calls would fail.
  HeldClaim bind(Claim::Terms terms);
  void listen(Claim& claim);
  void amend(Claim& claim, bool reusable, bool one_family);

  struct Listener {
    device::ProcessId process;
    Serial serial;
  };
  // A listener on `node`, or failing that and with `or_elsewhere`, on any other.
  [[nodiscard]] std::optional<Listener> find_listener(const adapter::Text& node, bool or_elsewhere, uint16_t space,
                                                      const SocketAddress& destination) const;

  // On any address.
  [[nodiscard]] bool has(Claim::Kind kind, const adapter::Text& node, uint16_t space, uint16_t port) const;

 private:
  template <class Matches>
  const Claim* find(Matches matches) const;
  HeldClaim take(Claim::Terms terms);
  uint16_t unused_port(uint16_t space);
  void check_free(const Claim::Terms& wanted, const Claim* own) const;

  const fabric::Registry& registry_;
  device::ProcessId self_;
  adapter::Text node_;
};

}  // namespace softhca::cm
