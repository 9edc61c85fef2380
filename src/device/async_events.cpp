#include "device/async_events.h"

namespace softhca::device {

void AsyncEvents::raise(Object* source, const ibv_async_event& event) {
  const std::lock_guard lock(mutex_);
  queue_.emplace_back(source, event);
  renew_token();
}

std::optional<ibv_async_event> AsyncEvents::take() {
  const std::lock_guard lock(mutex_);
  if (queue_.empty()) return std::nullopt;
  const auto [source, event] = queue_.front();
  queue_.pop_front();
  if (source != nullptr) ++source->events_delivered_;
  renew_token();
  return event;
}

void AsyncEvents::retract(const Object& source) {
  const std::lock_guard lock(mutex_);
  if (std::erase_if(queue_, [&](const auto& queued) { return queued.first == &source; }) != 0) renew_token();
}

// A fresh write also gives edge-triggered epoll its edge.
void AsyncEvents::renew_token() {
  pipe_.take();
  if (!queue_.empty()) pipe_.put(0);
}

}  // namespace softhca::device
