#include "fabric/local/peers.h"

#include <fcntl.h>

namespace softhca::fabric {

std::shared_ptr<Peer> Peers::find(ProcessId id) {
  std::unique_lock lock(mutex_);
  Entry& entry = entries_[id];
  if (entry.peer) return entry.peer;
  const os::Instant now = os::Clock::now();
  if (now < entry.ask_again_at) return nullptr;

  const os::CancellationBlock uncancellable;
  const pid_t pid = registry_.pid_of(id);
  const Contact& contact = registry_.member(id).contact;
  const auto reopen = [&](const os::FileRef& file) {
    errno = 0;
    os::Fd fd = os::reopen(pid, file, O_RDWR);
    if (fd || (errno != EMFILE && errno != ENFILE)) return fd;
    // The socket could not bring them either.
    if (!std::exchange(entry.is_named, true)) warn_of_descriptors(id);
    os::fail(EMFILE);
  };
  connect(entry, id, {reopen(contact.segment), reopen(contact.pages)});
  if (!entry.peer) {
    // Either socket's queue may be full. Unanswered messages count against ours, so they are repeated ever less often.
    if (socket_.send(id, Message::Kind::kWantFiles)) entry.interval *= 2;
    entry.ask_again_at = now + entry.interval;
  }
  std::shared_ptr<Peer> peer = entry.peer;
  lock.unlock();
  forget_the_dead();
  return peer;
}

void Peers::connect(Entry& entry, ProcessId id, Peer::Files files) {
  if (entry.peer || !files.segment || !files.pages) return;
  auto peer = std::make_shared<Peer>(std::move(files), id, registry_, socket_, channels_);
  // Otherwise what we read of it in the registry may have been its successor's.
  if (!registry_.is_alive(id)) return;
  entry.peer = std::move(peer);
  if (next_sweep() != os::kNever) return;
  next_sweep_ = os::Clock::now() + kSweepInterval;
  socket_.wake_self();
}

void Peers::receive_files(ProcessId from, Peer::Files files) {
  const std::lock_guard lock(mutex_);
  const auto asked = entries_.find(from);
  if (asked == entries_.end()) return;
  if (!files.pages) warn_of_descriptors(from);
  connect(asked->second, from, std::move(files));
}

void Peers::warn_of_descriptors(ProcessId id) const {
  os::warn("out of descriptors for reaching " + registry_.describe(id) + "; raise ulimit -n");
}

void Peers::forget_the_dead() {
  const os::CancellationBlock uncancellable;
  const std::lock_guard lock(mutex_);
  std::erase_if(entries_, [&](const auto& entry) { return !registry_.is_alive(entry.first); });
  next_sweep_ = entries_.empty() ? os::kNever : os::Clock::now() + kSweepInterval;
}

void Peers::sweep_if_due() {
  if (next_sweep() != os::kNever && os::Clock::now() >= next_sweep()) forget_the_dead();
}

void Peers::close_in_child() {
  channels_.close_in_child();
  for (auto& [id, entry] : entries_) {
    if (entry.peer) entry.peer->close_in_child();
  }
}

}  // namespace softhca::fabric
