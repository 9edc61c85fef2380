// The IP addresses and connection-manager ports that live processes have. cm/ports.h has the rules.
#pragma once

#include "adapter/identity.h"
#include "device/records.h"
#include "fabric/local/shared_pool.h"

namespace softhca::fabric {

// How requests reach one port of an adapter.
struct Terminus {
  device::Gid gid;
  uint16_t lid;
  device::Framing framing;
  uint8_t mtu;  // ibv_mtu
};

struct SocketAddress {
  adapter::IpAddress ip;
  uint16_t port = 0;
  uint16_t family = 0;  // AF_UNSPEC if there is none
  uint32_t scope = 0;
};

struct Claim {
  enum class Kind : uint8_t { kAddress, kBound, kListening };

  os::Relaxed<device::ProcessId> holder;  // 0 while free

  struct Terms {
    Kind kind;
    bool reusable;
    bool one_family;
    uint16_t space;  // rdma_port_space
    SocketAddress address;
    Terminus terminus;  // of an address
    uint64_t serial;    // of the id that has a port
    adapter::Text node;
  } terms;
};

struct Claims {
  os::RobustMutex mutex;  // two processes must not both find a port free
  uint32_t next_port;
  SharedPool<Claim, 1 << 16> pool;
};

}  // namespace softhca::fabric
