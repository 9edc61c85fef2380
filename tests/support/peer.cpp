#include "support/peer.h"

#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include <array>
#include <csignal>
#include <exception>
#include <filesystem>
#include <iterator>
#include <sstream>
#include <stdexcept>

#include "support/descriptor.h"
#include "support/wait.h"

namespace softhca::test {
namespace {

// Longer than any wait inside a task, so that the task is the one to say what it waited for.
constexpr Milliseconds kTaskDeadline = 4 * kDeadline;

// Words that start a command on another host.
constexpr const char* kPeerHost = "SOFTHCA_TEST_PEER_HOST";

std::vector<std::string> command_for(const Launch& launch) {
  std::vector<std::string> command = launch.wrapper;
  if (!launch.environment.empty()) {
    command.insert(command.begin(), launch.environment.begin(), launch.environment.end());
    command.insert(command.begin(), "env");
  }
  std::istringstream words(peers_are_elsewhere() && !launch.is_on_this_host ? std::getenv(kPeerHost) : "");
  command.insert(command.begin(), std::istream_iterator<std::string>(words), {});
  command.push_back(std::filesystem::read_symlink("/proc/self/exe"));
  command.emplace_back(kPeerArgument);
  return command;
}

pid_t spawn(const Launch& launch, int control) {
  std::vector<std::string> command = command_for(launch);
  std::vector<char*> arguments(command.size() + 1);
  for (size_t i = 0; i < command.size(); ++i) arguments[i] = command[i].data();

  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  if (launch.output >= 0) {
    posix_spawn_file_actions_adddup2(&actions, launch.output, STDOUT_FILENO);
    posix_spawn_file_actions_adddup2(&actions, launch.output, STDERR_FILENO);
  }
  posix_spawn_file_actions_adddup2(&actions, control, kControlDescriptor);
  pid_t pid = 0;
  const int error = posix_spawnp(&pid, arguments[0], &actions, nullptr, arguments.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  must(error, "starting a peer");
  return pid;
}

// Of a process that has not answered. It is left to be reaped.
std::string fate_of(pid_t pid) {
  siginfo_t info{};
  // Its socket closes a moment before it can be waited for.
  if (!eventually([&] { return waitid(P_PID, pid, &info, WEXITED | WNOHANG | WNOWAIT) != 0 || info.si_pid != 0; })) {
    return "hung";
  }
  if (info.si_pid == 0) return "is gone";
  if (info.si_code == CLD_EXITED) return "exited with status " + std::to_string(info.si_status);
  return std::string("died: ") + strsignal(info.si_status);
}

}  // namespace

bool peers_are_elsewhere() { return std::getenv(kPeerHost) != nullptr; }

Peer::Peer(const Launch& launch) {
  std::array<int, 2> sockets{};
  must(socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, sockets.data()), "socketpair");
  socket_ = sockets[0];
  pid_ = spawn(launch, Descriptor(sockets[1], "socketpair").get());
}

Peer::Peer(const Shape& shape, const Launch& launch) : Peer(launch) { open(shape); }

Peer::~Peer() {
  if (pid_ != 0 && std::uncaught_exceptions() == 0) {
    resume();
    shutdown(socket_, SHUT_WR);
    while (next_answer()) continue;
    int status = -1;
    if (eventually([&] { return waitpid(pid_, &status, WNOHANG) == pid_; })) pid_ = 0;
    EXPECT_EQ(status, 0) << "the peer did not exit cleanly";
  }
  kill();
  close(socket_);
}

void Peer::open(const Shape& shape) {
  run([=] { peer_endpoint().emplace(shape); });
}

Address Peer::address() {
  return run([](Endpoint& end) { return end.qp.address(); });
}

Remote Peer::memory() {
  return run([](Endpoint& end) { return end.memory.remote(); });
}

void Peer::connect(const Address& address, const Path& path, ibv_qp_state until) {
  run([=](Endpoint& end) { end.qp.connect(address, path, until); });
}

void Peer::suspend() const {
  ASSERT_NE(pid_, 0);  // That would stop the whole process group.
  ::kill(pid_, SIGSTOP);
  siginfo_t info{};
  must(waitid(P_PID, pid_, &info, WSTOPPED), "waitid");
}

void Peer::resume() const { ::kill(pid_, SIGCONT); }

void Peer::kill() {
  if (pid_ == 0) return;
  ::kill(pid_, SIGKILL);
  waitpid(pid_, nullptr, 0);
  pid_ = 0;
}

void Peer::send_task(Thunk thunk, const void* closure, size_t size) const {
  Message message{.thunk = reinterpret_cast<uintptr_t>(thunk) - reinterpret_cast<uintptr_t>(&serve_as_peer)};
  std::memcpy(message.payload.bytes.data(), closure, size);
  send_message(socket_, message);
}

void Peer::ask_to_stop() const { send_message(socket_, {.kind = Message::Kind::kStopTask}); }

bool Peer::has_answered() const { return readable(socket_, Milliseconds(0)); }

std::optional<Message> Peer::next_answer() const {
  for (Message message; readable(socket_, kTaskDeadline) && receive_message(socket_, message);) {
    if (message.kind != Message::Kind::kFailure) return message;
    ADD_FAILURE() << "in the peer: " << message.payload.bytes.data();
  }
  return std::nullopt;
}

Payload Peer::await_result() const {
  const std::optional<Message> answer = next_answer();
  if (!answer) throw std::runtime_error("the peer " + fate_of(pid_));
  if (answer->kind == Message::Kind::kThrew) {
    throw std::runtime_error(std::string("in the peer: ") + answer->payload.bytes.data());
  }
  return answer->payload;
}

void connect(QueuePair& qp, Peer& peer, const Path& path) {
  qp.connect(peer.address(), path);
  peer.connect(qp.address(), path);
}

Pair::Pair(const Shape& shape, const Path& local_path, const Path& peer_path)
    : peer(shape), local(shape), remote(peer.memory()) {
  local.qp.connect(peer.address(), local_path);
  peer.connect(local.qp.address(), peer_path);
}

}  // namespace softhca::test
