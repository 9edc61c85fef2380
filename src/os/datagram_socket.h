#pragma once

#include <sys/un.h>

#include <array>
#include <cstddef>
#include <span>
#include <string>

#include "os/clock.h"
#include "os/fd.h"

namespace softhca::os {

sockaddr_un unix_address(const std::string& path);

// A Unix datagram socket that can carry descriptors. Only `wait` blocks.
class DatagramSocket {
 public:
  static constexpr size_t kMaxFds = 2;
  using Fds = std::array<Fd, kMaxFds>;

  DatagramSocket();

  // Replaces whatever is at `path`.
  void bind(const std::string& path);

  // False, with errno set, if nobody is there or their queue is full.
  bool send(const std::string& path, std::span<const std::byte> message, std::span<const int> fds = {});

  // False once nothing is queued. Messages of another size are discarded.
  bool receive(std::span<std::byte> message, Fds& fds);

  // Also ends once one of `others` that is not negative is readable. False if it has lasted until the deadline.
  bool wait(Instant deadline, std::array<int, 3> others);
  // Ends another thread's wait, even if the socket's path has been removed or can no longer be reached.
  bool interrupt();

  void close() {
    socket_.reset();
    interruption_.reset();
  }

 private:
  Fd socket_;
  Fd interruption_;
};

}  // namespace softhca::os
