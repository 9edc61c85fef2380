#pragma once

#include "fabric/local/member_socket.h"

namespace softhca::fabric {

// A member of the fabric, this process or another.
class MemberHost : public device::Host {
 public:
  MemberHost(std::shared_ptr<os::Segment> segment, ProcessId id, MemberSocket& socket)
      : Host(std::move(segment)), id_(id), socket_(socket) {}

  [[nodiscard]] ProcessId id() const final { return id_; }

 private:
  bool send_wakeup() final { return socket_.wake(id_); }

  ProcessId id_;
  MemberSocket& socket_;
};

// This process, for its own requests: all of its memory is tier 1.
class OwnHost : public MemberHost {
 public:
  using MemberHost::MemberHost;

  device::Moved move(device::Direction direction, device::Place place, device::Spans spans, bool ends_message) override;
  device::Moved apply(device::Place place, const device::Operation& atomic, uint64_t& original) override;
  device::Mapping map(device::Place place) final { return device::Mapping::in_place(*place.region); }
  bool signal(const os::FileRef& channel, uint32_t token) final;
};

// This process, for a peer's requests: tier 3. A region that has been unmapped fails the request, not the process.
// For one thread at a time.
class GuardedHost final : public OwnHost {
 public:
  GuardedHost(std::shared_ptr<os::Segment> segment, ProcessId id, MemberSocket& socket, os::Arena& arena)
      : OwnHost(std::move(segment), id, socket), scratch_(arena, device::kGrhBytes) {}

  device::Moved move(device::Direction direction, device::Place place, device::Spans spans, bool ends_message) override;
  device::Moved apply(device::Place place, const device::Operation& atomic, uint64_t& original) override;

 private:
  os::Offset offset_in_segment(uintptr_t span, size_t length);

  os::Block scratch_;
};

}  // namespace softhca::fabric
