#include "fabric/local/own_host.h"

#include "device/copy.h"
#include "device/paging.h"
#include "os/token_pipe.h"
#include "os/tools.h"

namespace softhca::fabric {

using device::Direction;
using device::Moved;

Moved OwnHost::move(Direction direction, device::Place place, device::Spans spans, bool ends_message) {
  if (place.region->is_on_demand() &&
      !device::page_in(place.address, spans.length, direction == Direction::kIntoHost)) {
    return Moved::kFault;
  }
  device::copy_spans(direction, place.address, spans, ends_message);
  return Moved::kDone;
}

Moved OwnHost::apply(device::Place place, const device::Operation& atomic, uint64_t& original) {
  if (place.region->is_on_demand() && !device::page_in(place.address, device::kAtomicBytes, true)) return Moved::kFault;
  original = device::apply_atomic(place.address, atomic);
  return Moved::kDone;
}

bool OwnHost::signal(const os::FileRef& channel, uint32_t token) { return os::TokenPipe::put(channel.fd, token); }

// A request's data is in the mailbox. Only a GRH, which the responder makes up, is not.
os::Offset GuardedHost::offset_in_segment(uintptr_t span, size_t length) {
  if (const std::optional<os::Offset> offset = segment().find(os::pointer_to(span))) return *offset;
  os::require(length <= device::kGrhBytes, EIO);
  std::memcpy(&scratch_.as<std::byte>(), os::pointer_to(span), length);
  return scratch_.offset();
}

// The kernel copies, between the segment's file and the region, and so reports a fault instead of raising it.
Moved GuardedHost::move(Direction direction, device::Place place, device::Spans spans, bool ends_message) {
  const os::HiddenFromValgrind hidden;
  const int fd = segment().fd();
  uintptr_t address = place.address;
  bool intact = true;
  spans.for_each([&](uintptr_t span, size_t length, bool is_final) {
    const os::Offset offset = offset_in_segment(span, length);
    if (direction == Direction::kOutOfHost && os::may_write_up_to(offset + length)) {
      intact = intact && os::write_at(fd, offset, address, length);
    } else if (direction == Direction::kOutOfHost) {
      // The program has lowered its limit on file size. This leaves a moment in which another thread could unmap.
      intact = intact && device::page_in(address, length, false);
      if (intact) device::copy_bytes(span, address, length, false);
    } else {
      const size_t body = length - (ends_message && is_final ? device::final_word_bytes(address + length, length) : 0);
      intact = intact && os::read_at(fd, offset, address, body) &&
               os::read_at(fd, offset + body, address + body, length - body);
    }
    address += length;
  });
  return intact ? Moved::kDone : Moved::kFault;
}

Moved GuardedHost::apply(device::Place place, const device::Operation& atomic, uint64_t& original) {
  const os::HiddenFromValgrind hidden;
  const os::HiddenFromTsan dma(true);
  return os::probe_page(place.address, true) ? OwnHost::apply(place, atomic, original) : Moved::kFault;
}

}  // namespace softhca::fabric
