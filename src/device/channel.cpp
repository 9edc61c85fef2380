#include "device/channel.h"

#include "device/cq.h"

namespace softhca::device {

Channel::Channel(Context& owner) : ibv_comp_channel{&owner.context}, Object(owner) { fd = pipe_.program_fd(); }

void Channel::add(CompletionQueue& cq) {
  const std::lock_guard lock(mutex_);
  cqs_.emplace(cq.handle, &cq);
  ++refcnt;
}

void Channel::remove(CompletionQueue& cq) {
  const std::lock_guard lock(mutex_);
  cqs_.erase(cq.handle);
  --refcnt;
  if (!cq.has_undelivered_event()) return;
  // Its tokens would leave the descriptor readable with nothing to get.
  std::vector<uint32_t> others;
  while (const std::optional<uint32_t> token = pipe_.take()) {
    if (*token != cq.handle) others.push_back(*token);
  }
  for (const uint32_t token : others) pipe_.put(token);
}

CompletionQueue* Channel::deliver(uint32_t token) {
  const std::lock_guard lock(mutex_);
  const auto found = cqs_.find(token);
  if (found == cqs_.end() || !found->second->has_undelivered_event()) return nullptr;
  found->second->count_delivered_event();
  return found->second;
}

}  // namespace softhca::device
