#pragma once

#include <map>
#include <optional>
#include <set>
#include <tuple>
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
  // Those of an id, or only those about one of its groups, in the order in which they were raised.
  std::vector<Event> retract(Serial owner, std::optional<uint32_t> group = {});

 private:
  bool take_count();

  os::Fd semaphore_;
  uint64_t raised_ = 0;
  std::map<uint64_t, Event> queue_;                            // by the count of those raised
  std::set<std::tuple<Serial, uint32_t, uint64_t>> by_owner_;  // and then by group and place in the queue
};

}  // namespace softhca::cm
