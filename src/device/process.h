#pragma once

#include <map>

#include "adapter/registration.h"
#include "device/announcement.h"
#include "device/device.h"
#include "device/managed.h"
#include "device/progress.h"
#include "device/record_table.h"
#include "device/windows.h"

namespace softhca::device {

class Context;

// What all contexts of a process share: its segment, its place in a fabric and its progress thread.
// It lives from the first ibv_open_device to the last ibv_close_device.
class Process {
 public:
  Process(std::unique_ptr<Fabric> fabric, adapter::MemlockSetting memlock);
  Process(const Process&) = delete;
  Process& operator=(const Process&) = delete;
  ~Process();

  [[nodiscard]] Fabric& fabric() const { return *fabric_; }
  [[nodiscard]] Host& host() const { return host_; }
  [[nodiscard]] os::Arena& arena() const { return fabric_->arena(); }
  [[nodiscard]] Progress& progress() { return progress_; }

  ManagedQps& managed_qps() { return managed_qps_; }

  Windows& windows() { return windows_; }

  RecordTable<RegionDirectory>& regions() { return regions_; }
  RecordTable<QpDirectory>& qps() { return qps_; }
  RecordTable<CqDirectory>& cqs() { return cqs_; }
  RecordTable<ReceiveQueueDirectory>& receive_queues() { return receive_queues_; }

  // The caller serialises these four. A context is closed once it has no objects.
  std::shared_ptr<Adapter> open_adapter(const Device& device);
  Context& open(Device& device);
  void close(Context& context);
  [[nodiscard]] bool has_contexts() const { return !contexts_.empty(); }

  // That task is attended each time the progress thread has slept. Null for none. With progress paused.
  void attend_after_sleep(Task* task) { after_sleep_ = task; }

  [[nodiscard]] Announcement announce() const { return {host_.header(), id_}; }
  void await_announcers(Subject subject) const;

  uint32_t next_domain_number() { return ++domains_; }

  // Throws as the kernel would refuse.
  void lock_pages(uint64_t pages);
  void unlock_pages(uint64_t pages) { locked_pages_ -= pages; }

  // After a fork the child has a copy of this object, but not the segment or the thread.
  void abandon_in_child();
  [[nodiscard]] bool is_abandoned() const { return abandoned_; }

 private:
  std::unique_ptr<Fabric> fabric_;
  Host& host_;
  bool abandoned_ = false;
  RecordTable<RegionDirectory> regions_;
  RecordTable<QpDirectory> qps_;
  RecordTable<CqDirectory> cqs_;
  RecordTable<ReceiveQueueDirectory> receive_queues_;
  Windows windows_{host_};
  ManagedQps managed_qps_;
  std::map<uint32_t, std::weak_ptr<Adapter>> adapters_;
  std::vector<std::unique_ptr<Context>> contexts_;  // changed with progress paused
  Task* after_sleep_ = nullptr;
  std::atomic<uint32_t> domains_{0};
  adapter::MemlockSetting memlock_;
  std::atomic<uint64_t> locked_pages_{0};
  Progress progress_;
  ProcessId id_;
};

}  // namespace softhca::device
