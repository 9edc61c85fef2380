#include "cm/lines.h"

#include <poll.h>
#include <sys/epoll.h>
#include <sys/socket.h>

#include "os/datagram_socket.h"
#include "os/file.h"
#include "os/tools.h"

namespace softhca::cm {
namespace {

constexpr LineId kListener = 0;
constexpr int kSocketFlags = SOCK_CLOEXEC | SOCK_NONBLOCK;

os::Fd line_socket() { return os::Fd(os::checked(socket(AF_UNIX, SOCK_SEQPACKET | kSocketFlags, 0))); }

}  // namespace

Lines::Lines(const fabric::Registry& registry, device::ProcessId self)
    : registry_(registry),
      path_(path_of(self)),
      poller_(os::set_aside(os::Fd(os::checked(epoll_create1(EPOLL_CLOEXEC))))),
      listener_(os::set_aside(line_socket())) {
  const sockaddr_un address = os::unix_address(path_);
  unlink(path_.c_str());
  if (bind(listener_.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address) != 0 ||
      listen(listener_.get(), fabric::kMaxMembers) != 0) {
    os::fail_setup("cannot create the socket " + path_);
  }
  // By edge, so that a call which cannot be answered for lack of descriptors does not make us spin.
  watch(EPOLL_CTL_ADD, listener_.get(), kListener, EPOLLIN | EPOLLET);
}

Lines::~Lines() { unlink(path_.c_str()); }

std::string Lines::path_of(device::ProcessId process) const { return registry_.socket_path(process) + "-cm"; }

void Lines::watch(int operation, int fd, LineId id, uint32_t events) const {
  epoll_event event{events, {.u64 = id}};
  os::checked(epoll_ctl(poller_.get(), operation, fd, &event));
}

LineId Lines::add(os::Fd socket) {
  socket = os::set_aside(std::move(socket));
  watch(EPOLL_CTL_ADD, socket.get(), ++last_, EPOLLIN);
  lines_[last_].socket = std::move(socket);
  return last_;
}

LineId Lines::open(device::ProcessId to) {
  if (!opened_.contains(to)) {
    const std::lock_guard lock(forking_);
    os::Fd socket = line_socket();
    const sockaddr_un address = os::unix_address(path_of(to));
    if (connect(socket.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address) != 0) return 0;
    const LineId id = add(std::move(socket));
    lines_.at(id).opened_to = to;
    opened_[to] = id;
  }
  ++lines_.at(opened_.at(to)).users;
  return opened_.at(to);
}

void Lines::release(LineId id) {
  const auto found = lines_.find(id);
  if (found == lines_.end() || found->second.opened_to == 0) return;
  if (--found->second.users == 0 && found->second.unsent.empty()) close(id);
}

void Lines::close(LineId id) {
  const std::lock_guard lock(forking_);
  const Line& line = lines_.at(id);
  // Closing would not do it while a child that is about to exec has the descriptor.
  watch(EPOLL_CTL_DEL, line.socket.get(), id, 0);
  opened_.erase(line.opened_to);
  lines_.erase(id);
}

void Lines::send(LineId id, const Message& message) {
  const auto found = lines_.find(id);
  if (found == lines_.end()) return;
  Line& line = found->second;
  const os::HiddenFromValgrind padding;
  if (line.unsent.empty()) {
    if (::send(line.socket.get(), &message, sizeof message, MSG_NOSIGNAL) >= 0 || errno == EPIPE) return;
    watch(EPOLL_CTL_MOD, line.socket.get(), id, EPOLLIN | EPOLLOUT);
  }
  line.unsent.push_back(message);
}

void Lines::flush(LineId id) {
  Line& line = lines_.at(id);
  const os::HiddenFromValgrind padding;
  for (; !line.unsent.empty(); line.unsent.pop_front()) {
    if (::send(line.socket.get(), &line.unsent.front(), sizeof(Message), MSG_NOSIGNAL) < 0) return;
  }
  watch(EPOLL_CTL_MOD, line.socket.get(), id, EPOLLIN);
  if (line.opened_to != 0 && line.users == 0) close(id);
}

void Lines::answer_calls() {
  const std::lock_guard lock(forking_);
  while (os::Fd socket{accept4(listener_.get(), nullptr, nullptr, kSocketFlags)}) add(std::move(socket));
  const bool lacks_descriptor = errno == EMFILE || errno == ENFILE;
  // That error comes even if nobody is calling.
  pollfd call{listener_.get(), POLLIN};
  const bool is_unanswered = lacks_descriptor && poll(&call, 1, 0) > 0;
  if (!std::exchange(has_unanswered_call_, is_unanswered) && is_unanswered)
    os::warn("out of descriptors for a new connection; raise ulimit -n");
}

void Lines::receive(const std::function<void(LineId, const Message*)>& deliver) {
  if (has_unanswered_call_) answer_calls();
  std::array<epoll_event, 64> ready{};
  const int count = epoll_wait(poller_.get(), ready.data(), ready.size(), 0);
  for (const epoll_event& event : std::span(ready.data(), std::max(count, 0))) {
    const LineId id = event.data.u64;
    if (id == kListener) answer_calls();
    if ((event.events & EPOLLOUT) != 0 && lines_.contains(id)) flush(id);
    for (Message message{}; lines_.contains(id);) {
      const ssize_t size = recv(lines_.at(id).socket.get(), &message, sizeof message, MSG_TRUNC);
      // A peer that closed with something unread says so first, and what it had sent is still there.
      if (size < 0 && errno == ECONNRESET) continue;
      if (size < 0 && errno == EAGAIN) break;
      const bool whole = size == sizeof message;
      if (!whole) close(id);
      deliver(id, whole ? &message : nullptr);
    }
  }
}

void Lines::after_fork_in_child() {
  for (auto& [id, line] : lines_) line.socket.reset();
  listener_.reset();
  poller_.reset();
  forking_.unlock();
}

}  // namespace softhca::cm
