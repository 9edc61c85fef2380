#include "cm/event_channel.h"

#include <sys/eventfd.h>
#include <sys/uio.h>

#include <algorithm>

#include "os/error.h"

namespace softhca::cm {

EventChannel::EventChannel() : semaphore_(os::checked(eventfd(0, EFD_SEMAPHORE | EFD_CLOEXEC))) {}

void EventChannel::raise(const Event& event) {
  // Both are allocated before either is entered.
  const uint64_t place = ++raised_;
  auto queued = decltype(queue_){{place, event}}.extract(place);
  by_owner_.emplace(event.owner, event.group, place);
  queue_.insert(std::move(queued));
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
  const auto [place, event] = *queue_.begin();
  queue_.erase(place);
  by_owner_.erase({event.owner, event.group, place});
  // The count of an event that was retracted may have brought the caller here, and this one's is then still there.
  while (queue_.empty() && take_count()) {
  }
  return event;
}

std::vector<Event> EventChannel::retract(Serial owner, std::optional<uint32_t> group) {
  const auto first = by_owner_.lower_bound({owner, group.value_or(0), 0});
  const auto end = by_owner_.upper_bound({owner, group.value_or(UINT32_MAX), UINT64_MAX});
  std::vector<uint64_t> places;
  for (auto next = first; next != end; ++next) places.push_back(std::get<2>(*next));
  std::sort(places.begin(), places.end());
  std::vector<Event> retracted;
  retracted.reserve(places.size());
  by_owner_.erase(first, end);
  for (const uint64_t place : places) {
    retracted.push_back(queue_.extract(place).mapped());
    take_count();
  }
  return retracted;
}

}  // namespace softhca::cm
