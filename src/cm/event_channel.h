#pragma once

#include <deque>
#include <functional>
#include <optional>
#include <vector>

#include "cm/message.h"
#include "os/fd.h"

namespace softhca::cm {

struct Event {
  Serial owner;        // the id that it counts against: for a request, the listener
  uint32_t group = 0;  // the multicast group that it is about
  ucma_abi_event_resp response{};
};

// The descriptor is a semaphore with a count for each event, so it can be polled, and made non-blocking.
// The caller serialises calls.
class EventChannel {
 public:
  EventChannel();
  explicit EventChannel(os::Fd semaphore) : semaphore_(std::move(semaphore)) {}

  [[nodiscard]] int fd() const { return semaphore_.get(); }

  void raise(const Event& event);
  // After reading a count. Nothing, if that event has been retracted since.
  std::optional<Event> take();
  std::vector<Event> retract(const std::function<bool(const Event&)>& matches);

 private:
  bool take_count();

  os::Fd semaphore_;
  std::deque<Event> queue_;
};

}  // namespace softhca::cm
