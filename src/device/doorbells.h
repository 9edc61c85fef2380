#pragma once

#include <memory>
#include <mutex>
#include <span>

#include "device/records.h"

namespace softhca::device {

// A context's doorbell registers. Requests do not need them to run: they are here so that QPs contend for them, and
// are counted doing so, as on the adapter that the profile describes.
class Doorbells {
 public:
  // Reads the MLX5_* variables. Throws as ibv_open_device would fail.
  explicit Doorbells(const adapter::Profile& profile);

  [[nodiscard]] const adapter::DoorbellConfig& config() const { return config_; }

  // A QP's or a thread domain's hold on a register.
  class Assignment {
   public:
    enum class For : uint8_t { kQp, kThreadDomain };

    Assignment(Doorbells& doorbells, For user);
    Assignment(const Assignment&) = delete;
    Assignment& operator=(const Assignment&) = delete;
    ~Assignment();

    void describe(QpRecord& qp) const;
    // Ends a post call that queued `posted` requests, of which `last` is the last, stored at `wqe`.
    void ring(QpRecord& qp, uint32_t posted, const adapter::PostedWqe& last, std::span<const std::byte> wqe) const;

   private:
    struct Register;
    friend Doorbells;

    Doorbells& doorbells_;
    adapter::Doorbell doorbell_;
    std::shared_ptr<Register> register_;
  };

 private:
  adapter::DoorbellConfig config_;
  std::mutex mutex_;  // threads create and destroy QPs concurrently
  adapter::DoorbellAssigner assigner_;
  std::array<std::shared_ptr<Assignment::Register>, adapter::kMaxSharedRegisters> shared_;
};

// Under MLX5_SINGLE_THREADED the real library takes no locks, and aborts if it catches two threads in one queue.
class ThreadCheck {
 public:
  explicit ThreadCheck(const Doorbells& doorbells) : enabled_(doorbells.config().single_threaded) {}

  void lock() {
    if (enabled_ && occupied_.exchange(true)) [[unlikely]]
      abort_program();
  }
  void unlock() {
    if (enabled_) [[unlikely]]
      occupied_ = false;
  }

 private:
  [[noreturn]] static void abort_program();

  bool enabled_;
  std::atomic<bool> occupied_{false};
};

// Holds a queue for a post. Unlocking is its last access to the queue: another thread may have seen the request
// complete by then, and be waiting for the lock in order to destroy it.
template <class Lock>
class Posting {
 public:
  Posting(ThreadCheck& check, Lock& lock) : check_(check), lock_(lock) {
    check.lock();
    lock.lock();
  }
  Posting(ThreadCheck& check, Lock& lock, std::adopt_lock_t /*held*/) : check_(check), lock_(lock) {}
  Posting(const Posting&) = delete;
  Posting& operator=(const Posting&) = delete;
  ~Posting() {
    check_.unlock();
    lock_.unlock();
  }

 private:
  ThreadCheck& check_;
  Lock& lock_;
};

}  // namespace softhca::device
