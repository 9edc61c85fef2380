#pragma once

#include <csignal>
#include <optional>

namespace softhca::os {

// Blocks every signal in this thread for a scope. A thread started within it keeps them blocked.
class SignalBlock {
 public:
  SignalBlock();
  SignalBlock(const SignalBlock&) = delete;
  SignalBlock& operator=(const SignalBlock&) = delete;
  ~SignalBlock();

 private:
  sigset_t previous_{};
};

// Holds off pthread_cancel for a scope, so that no verb is unwound in the middle of a change to shared state.
class CancellationBlock {
 public:
  CancellationBlock();
  CancellationBlock(const CancellationBlock&) = delete;
  CancellationBlock& operator=(const CancellationBlock&) = delete;
  ~CancellationBlock();

 private:
  int previous_ = 0;
};

std::optional<unsigned> thread_count();

// The calling thread wakes on time, and from Linux 6.12 on it then takes the core from one that spins.
void ask_for_short_turns();

}  // namespace softhca::os
