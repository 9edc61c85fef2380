#pragma once

// What a test and its peer process say to each other. Both run the same executable, at different addresses.

#include <array>
#include <cstddef>
#include <cstdint>
#include <string_view>

namespace softhca::test {

constexpr std::string_view kPeerArgument = "--peer";
constexpr int kControlDescriptor = 3;

struct alignas(std::max_align_t) Payload {
  std::array<char, 2048> bytes{};
};

// Calls the closure that is in the payload, and leaves the result in its place.
using Thunk = void (*)(Payload&);

struct Message {
  enum class Kind { kTask, kStopTask, kFailure, kResult, kThrew };

  Kind kind = Kind::kTask;
  uintptr_t thunk = 0;  // Counted from `serve_as_peer`.
  Payload payload;
};

void send_message(int socket, const Message& message);
// False once the other end has closed.
bool receive_message(int socket, Message& message);

// The peer's main function.
int serve_as_peer();

}  // namespace softhca::test
