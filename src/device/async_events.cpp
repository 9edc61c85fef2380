#include "device/async_events.h"

namespace softhca::device {

void AsyncEvents::raise(Object* source, const ibv_async_event& event) {
  const std::lock_guard lock(mutex_);
  queue_.emplace_back(source, event);
  if (queue_.size() == 1) pipe_.put(0);
}

std::optional<ibv_async_event> AsyncEvents::take() {
  const std::lock_guard lock(mutex_);
  if (queue_.empty()) return std::nullopt;
  const auto [source, event] = queue_.front();
  queue_.pop_front();
  if (source != nullptr) ++source->events_delivered_;
  // A token of an event that was retracted may have brought the caller here, and this one's is then still there.
  pipe_.take();
  if (!queue_.empty()) pipe_.put(0);
  return event;
}

void AsyncEvents::retract(const Object& source) {
  const std::lock_guard lock(mutex_);
  const size_t retracted = std::erase_if(queue_, [&](const auto& queued) { return queued.first == &source; });
  if (retracted != 0 && queue_.empty()) pipe_.take();
}

}  // namespace softhca::device
