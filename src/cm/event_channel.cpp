#include "cm/event_channel.h"

#include <sys/eventfd.h>
#include <sys/uio.h>

#include "os/error.h"

namespace softhca::cm {

EventChannel::EventChannel() : semaphore_(os::checked(eventfd(0, EFD_SEMAPHORE | EFD_CLOEXEC))) {}

void EventChannel::raise(const Event& event) {
  queue_.push_back(event);
  eventfd_write(fd(), 1);
}

// Whether the descriptor blocks is the program's choice, and a thread of its may have read the count already.
bool EventChannel::take_count() {
  eventfd_t count = 0;
  const iovec into{&count, sizeof count};
  return preadv2(fd(), &into, 1, -1, RWF_NOWAIT) > 0;
}

std::optional<Event> EventChannel::take() {
  if (queue_.empty()) return std::nullopt;
  const Event event = queue_.front();
  queue_.pop_front();
  // The count of an event that was retracted may have brought the caller here, and this one's is then still there.
  while (queue_.empty() && take_count()) {
  }
  return event;
}

std::vector<Event> EventChannel::retract(const std::function<bool(const Event&)>& matches) {
  std::vector<Event> retracted;
  std::erase_if(queue_, [&](const Event& event) {
    if (!matches(event)) return false;
    retracted.push_back(event);
    take_count();
    return true;
  });
  return retracted;
}

}  // namespace softhca::cm
