#pragma once

#include "fabric/local/registry.h"
#include "os/datagram_socket.h"
#include "os/thread.h"

namespace softhca::fabric {

// What members tell each other over their sockets. Every message also ends the receiver's sleep.
struct Message {
  enum class Kind : uint32_t {
    kWake,
    kWantFiles,  // from a process that /proc does not let in
    kFiles,      // the segment and the adopted pages
  };
  Kind kind;
  ProcessId from;
};

// A member's socket in the fabric's directory.
class MemberSocket {
 public:
  MemberSocket(const Registry& registry, ProcessId self) : registry_(registry), self_(self) {
    socket_.bind(registry.socket_path(self));
  }

  bool send(ProcessId to, Message::Kind kind, std::span<const int> fds = {}) {
    const Message message{kind, self_};
    return socket_.send(registry_.socket_path(to), std::as_bytes(std::span(&message, 1)), fds);
  }

  bool wake(ProcessId member) { return member == self_ ? wake_self() : send(member, Message::Kind::kWake); }
  bool wake_self() { return socket_.interrupt() || wake_from_outside(); }

  bool receive(Message& message, os::DatagramSocket::Fds& fds) {
    return socket_.receive(std::as_writable_bytes(std::span(&message, 1)), fds);
  }

  bool wait(os::Instant deadline, std::array<int, 3> others) { return socket_.wait(deadline, others); }
  void close_in_child() { socket_.close(); }

 private:
  // The program has closed our descriptors, but the sleeping thread keeps the socket open.
  [[nodiscard]] bool wake_from_outside() const {
    const os::CancellationBlock uncancellable;
    return os::DatagramSocket().send(registry_.socket_path(self_), {});
  }

  const Registry& registry_;
  ProcessId self_;
  os::DatagramSocket socket_;
};

}  // namespace softhca::fabric
