#pragma once

#include <map>

#include "fabric/local/peer.h"

namespace softhca::fabric {

// The other members that this process has reached.
class Peers {
 public:
  Peers(const Registry& registry, MemberSocket& socket) : registry_(registry), socket_(socket) {}

  // Null while the peer's files have been asked for and have not come.
  std::shared_ptr<Peer> find(ProcessId id);
  void receive_files(ProcessId from, Peer::Files files);
  // A dead peer's memory is freed only once nobody has its files.
  void forget_the_dead();
  // No request may come to find a peer dead, so the progress thread looks too, for as long as there are any.
  [[nodiscard]] os::Instant next_sweep() const { return next_sweep_; }
  void sweep_if_due();

  // Keeps the table as it is across a fork.
  void lock() { mutex_.lock(); }
  void unlock() { mutex_.unlock(); }
  void close_in_child();

 private:
  struct Entry {
    std::shared_ptr<Peer> peer;
    bool is_named = false;  // in a warning
    os::Instant ask_again_at{};
    os::Duration interval = std::chrono::milliseconds(10);
  };

  static constexpr os::Duration kSweepInterval = std::chrono::seconds(1);

  void warn_of_descriptors(ProcessId id) const;
  void connect(Entry& entry, ProcessId id, Peer::Files files);

  const Registry& registry_;
  MemberSocket& socket_;
  ChannelCache channels_;
  std::mutex mutex_;  // posting threads and the progress thread add peers
  std::map<ProcessId, Entry> entries_;
  std::atomic<os::Instant> next_sweep_{os::kNever};  // stored under the mutex
};

}  // namespace softhca::fabric
