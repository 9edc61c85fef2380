#pragma once

// Numbered messages of varied length, for tests that must show that none is lost, repeated, reordered or mixed up.

#include <cstddef>
#include <cstdint>
#include <map>

#include "support/endpoint.h"

namespace softhca::test {

// The room that each message has. It fits a datagram on every adapter.
constexpr size_t kSlot = 1024;

// Sends the messages from `first` up to `last`, keeping the send queue full. Senders are numbered from 0 to 255.
void send_stream(const Endpoint& end, uint32_t sender, uint32_t first, uint32_t last);

// Keeps an endpoint's receive queue full, and checks what arrives.
class StreamReceiver {
 public:
  explicit StreamReceiver(const Endpoint& end);

  // Checks that the message is whole and follows its sender's last one, then posts its buffer again.
  testing::AssertionResult take(const ibv_wc& completion);
  // Takes completions until this sender has delivered `count` messages.
  testing::AssertionResult take_until(uint32_t sender, uint32_t count);
  uint32_t taken_from(uint32_t sender) { return taken_[sender]; }
  void post(uint64_t slot) const;

 private:
  const Endpoint& end_;
  std::map<uint32_t, uint32_t> taken_;
};

}  // namespace softhca::test
