#pragma once

#include <unistd.h>

#include <atomic>
#include <functional>
#include <thread>
#include <utility>

#include "support/process.h"
#include "support/wait.h"

namespace softhca::test {

// Makes a call on a thread of its own, and waits until it has blocked or returned.
class BlockedCall {
 public:
  explicit BlockedCall(std::function<void()> call)
      : thread_([this, call = std::move(call)] {
          thread_id_ = gettid();
          call();
          returned_ = true;
        }) {
    EXPECT_TRUE(eventually([this] { return returned_ || (thread_id_ != 0 && is_asleep(thread_id_)); }));
  }

  bool returns(Milliseconds limit = kDeadline) const {
    return eventually([this] { return returned_.load(); }, limit);
  }
  void signal(int number) { pthread_kill(thread_.native_handle(), number); }

 private:
  std::atomic<int> thread_id_ = 0;
  std::atomic<bool> returned_ = false;
  std::jthread thread_;
};

}  // namespace softhca::test
