#pragma once

#include <unordered_map>

#include "device/context.h"

namespace softhca::device {

// A completion channel. Events are counted in their CQs' records; a token in the pipe only says which CQ to look at.
class Channel : public ibv_comp_channel, public Object {
 public:
  explicit Channel(Context& owner);

  [[nodiscard]] const os::FileRef& pipe() const { return pipe_.ref(); }

  void add(CompletionQueue& cq);
  // Takes its undelivered events with it.
  void remove(CompletionQueue& cq);

  // The CQ whose event a token announces. Null if that has been delivered or dropped already.
  CompletionQueue* deliver(uint32_t token);

  template <class Visit>
  void for_each_cq(Visit visit) {
    const std::lock_guard lock(mutex_);
    for (const auto& [token, cq] : cqs_) visit(*cq);
  }

 private:
  os::TokenPipe pipe_;
  std::mutex mutex_;  // an event must be either counted as delivered or dropped, while its CQ is destroyed
  std::unordered_map<uint32_t, CompletionQueue*> cqs_;
};

}  // namespace softhca::device
