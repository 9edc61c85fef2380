#include "preload/ucma/descriptors.h"

#include <fcntl.h>
#include <sys/eventfd.h>
#include <sys/syscall.h>

#include <cstring>

#include "preload/abi.h"
#include "preload/instruments.h"
#include "preload/runtime.h"
#include "preload/ucma/commands.h"

namespace softhca::preload::ucma {
namespace {

constexpr const char* kCharacterDevice = "/dev/infiniband/rdma_cm";

// The manager lives for as long as there is a channel.
struct Channels {
  std::map<int, cm::EventChannel> open;
  cm::Manager* manager = nullptr;
  Channels* inherited = nullptr;  // from before a fork, kept where a leak checker finds them
};

// A channel must not be closed, nor the process fork, in the middle of a command.
std::mutex channels_lock;
Channels* channels = nullptr;

// librdmacm's first channel is its own, for finding out what the kernel supports. No fault is meant for that one.
std::atomic<bool> has_probed{false};
// This thread's last command was one after which librdmacm waits for acknowledgements.
thread_local bool awaits_acknowledgements = false;
thread_local bool are_acknowledgements_overdue = false;

cm::EventChannel* channel_at(int fd) {
  if (channels == nullptr) return nullptr;
  const auto found = channels->open.find(fd);
  return found == channels->open.end() ? nullptr : &found->second;
}

Channels* inheritance_with(int fd) {
  Channels* older = channels == nullptr ? nullptr : channels->inherited;
  while (older != nullptr && !older->open.contains(fd)) older = older->inherited;
  return older;
}

void hold_channels_for_fork() {
  channels_lock.lock();
  if (channels != nullptr && channels->manager != nullptr) channels->manager->lines().before_fork();
}

void release_channels_in_parent() {
  if (channels != nullptr && channels->manager != nullptr) channels->manager->lines().after_fork_in_parent();
  channels_lock.unlock();
}

void abandon_channels_in_child() {
  if (channels != nullptr && channels->manager != nullptr) {
    channels->manager->lines().after_fork_in_child();
    channels = new Channels{.inherited = channels};
  }
  channels_lock.unlock();
}

void tidy_channels() {
  if (!channels->open.empty()) return;
  if (std::exchange(channels->manager, nullptr) != nullptr) close_manager();
  if (channels->inherited == nullptr) delete std::exchange(channels, nullptr);
}

int open_channel() {
  // After the runtime's handlers, so that a fork takes this lock before the runtime's, as a command does.
  [[maybe_unused]] static const int watching =
      pthread_atfork(hold_channels_for_fork, release_channels_in_parent, abandon_channels_in_child);
  start_instruments();
  if (has_probed) enter("rdma_create_event_channel");
  const std::lock_guard lock(channels_lock);
  cm::EventChannel channel;
  if (channels == nullptr) channels = new Channels;
  if (channels->manager == nullptr) channels->manager = &open_manager();
  const int fd = channel.fd();
  // The number can only be in use if the program has closed that descriptor behind librdmacm's back.
  os::require(channels->open.try_emplace(fd, std::move(channel)).second, EBADF);
  return fd;
}

// Nothing if that is no channel. Otherwise whether the command is done, or has to be run again.
std::optional<bool> run_on_channel(int fd, std::span<const std::byte> command) {
  const std::lock_guard lock(channels_lock);
  if (cm::EventChannel* channel = channel_at(fd)) {
    const auto paused = channels->manager->lock();
    return run_command({*channels->manager, *channel, channel_at}, command);
  }
  if (inheritance_with(fd) == nullptr) return std::nullopt;
  // A forked child's destructors may destroy what it inherited. Those ids are the parent's, and stay.
  if (command_of(command) != UCMA_CMD_DESTROY_ID) refuse_inherited();
  pretend_destroyed(command);
  return true;
}

bool is_channel(int fd) {
  const std::lock_guard lock(channels_lock);
  return channel_at(fd) != nullptr;
}

}  // namespace

int open_descriptor(const char* path, int flags, mode_t mode) {
  if (std::strcmp(path, kCharacterDevice) != 0) return open(path, flags, mode);
  return guarded([](int /*error*/) { return -1; }, open_channel);
}

// Where the machine has the real device, librdmacm has asked the kernel for its number, and compares.
int examine_descriptor(int fd, struct stat* status) {
  if (!is_channel(fd)) return fstat(fd, status);
  if (syscall(SYS_newfstatat, AT_FDCWD, kCharacterDevice, status, 0) != 0) *status = {.st_mode = S_IFCHR | DEFFILEMODE};
  return 0;
}

ssize_t write_descriptor(int fd, const void* bytes, size_t size) {
  const std::span command(static_cast<const std::byte*>(bytes), size);
  if (device::observed() && has_probed && is_channel(fd)) {
    const std::optional<device::Verb> call = call_of(command);
    if (call && returning_errno([&] { enter(*call); }) != 0) return -1;
    are_acknowledgements_overdue = false;
    awaits_acknowledgements =
        call && (*call == "rdma_destroy_id" || *call == "rdma_migrate_id" || *call == "rdma_leave_multicast");
  }
  for (std::optional<bool> done = false; done == false;) {
    // Outside of every guard: it may block, and the thread may be cancelled in it.
    if (eventfd_t count = 0;
        command_of(command) == UCMA_CMD_GET_EVENT && is_channel(fd) && eventfd_read(fd, &count) != 0)
      return -1;
    if (returning_errno([&] { done = run_on_channel(fd, command); }) != 0) return -1;
    if (!done) return write(fd, bytes, size);
  }
  os::note_completion();
  return static_cast<ssize_t>(size);
}

int wait_on_condition(pthread_cond_t* condition, pthread_mutex_t* mutex) {
  if (!awaits_acknowledgements) return pthread_cond_wait(condition, mutex);
  if (!std::exchange(are_acknowledgements_overdue, false)) {
    // To its caller a timeout is a spurious wake-up, after which it calls again only if it still has to wait.
    are_acknowledgements_overdue = !device::await_acknowledgement(*condition, *mutex);
    return 0;
  }
  returning_errno(
      [] { device::notify(&device::Observer::on_unacknowledged, nullptr, device::EventKind::kConnection, 0); });
  const int error = pthread_cond_wait(condition, mutex);
  device::notify(&device::Observer::on_acknowledged);
  return error;
}

int close_descriptor(int fd) {
  bool closed = false;
  const int result = returning_minus_one([&] {
    const std::lock_guard lock(channels_lock);
    if (Channels* older = inheritance_with(fd)) closed = older->open.erase(fd) != 0;
    const cm::EventChannel* channel = channel_at(fd);
    if (channel == nullptr) return;
    {
      const auto paused = channels->manager->lock();
      channels->manager->destroy_all(*channel);
    }
    closed = channels->open.erase(fd) != 0;
    has_probed = true;
    tidy_channels();
  });
  return closed || result != 0 ? result : close(fd);
}

}  // namespace softhca::preload::ucma
