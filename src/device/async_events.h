#pragma once

#include <infiniband/verbs.h>

#include <deque>
#include <mutex>

#include "device/object.h"
#include "os/token_pipe.h"

namespace softhca::device {

// A context's asynchronous events. Its descriptor holds one token for as long as any is queued.
class AsyncEvents {
 public:
  [[nodiscard]] int fd() const { return pipe_.program_fd(); }

  // `source` is null for an event of the device.
  void raise(Object* source, const ibv_async_event& event);

  // After reading a token. Nothing, if that event has been retracted since.
  std::optional<ibv_async_event> take();

  void retract(const Object& source);

 private:
  os::TokenPipe pipe_;
  std::mutex mutex_;  // an event must be either counted as delivered or retracted, while its source is destroyed
  std::deque<std::pair<Object*, ibv_async_event>> queue_;
};

}  // namespace softhca::device
