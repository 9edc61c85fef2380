#pragma once

#include <sys/un.h>

#include <array>
#include <cstddef>
#include <span>
#include <string>

#include "os/clock.h"
#include "os/wakeup_pipe.h"

namespace softhca::os {

sockaddr_un unix_address(const std::string& path);

// A Unix datagram socket that can carry descriptors. Only `wait` blocks.
class DatagramSocket {
 public:
  static constexpr size_t kMaxFds = 3;
  using Fds = std::array<Fd, kMaxFds>;

  DatagramSocket();

  // Replaces whatever is at `path`.
  void bind(const std::string& path);

  // False, with errno set, if nobody is there or their queue is full.
  bool send(const std::string& path, std::span<const std::byte> message, std::span<const int> fds = {});

  // False once nothing is queued. Messages of another size are discarded.
  bool receive(std::span<std::byte> message, Fds& fds);

  // Also ends once the pipe is woken, or one of `others` that is not negative is readable. False if it has lasted until
  // the deadline.
  bool wait(Instant deadline, WakeupPipe& wakeups, std::array<int, 3> others);

  void close() { socket_.reset(); }

 private:
  Fd socket_;
  FileRef ref_;
};

}  // namespace softhca::os
