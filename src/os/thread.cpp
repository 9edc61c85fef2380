#include "os/thread.h"

#include <pthread.h>
#include <sched.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cstdint>

namespace softhca::os {

SignalBlock::SignalBlock() {
  sigset_t all;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &previous_);
}

SignalBlock::~SignalBlock() { pthread_sigmask(SIG_SETMASK, &previous_, nullptr); }

CancellationBlock::CancellationBlock() { pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &previous_); }

CancellationBlock::~CancellationBlock() { pthread_setcancelstate(previous_, nullptr); }

void ask_for_short_turns() {
  prctl(PR_SET_TIMERSLACK, 1000, 0, 0, 0);
  // The first version of sched_attr, which glibc does not declare.
  struct {
    uint32_t size, policy;
    uint64_t flags;
    int32_t nice;
    uint32_t priority;
    uint64_t runtime, deadline, period;
  } attributes{};
  if (syscall(SYS_sched_getattr, 0, &attributes, sizeof attributes, 0) != 0 || attributes.policy != SCHED_OTHER) return;
  attributes.runtime = 100'000;
  syscall(SYS_sched_setattr, 0, &attributes, 0);
}

std::optional<unsigned> thread_count() {
  // A directory has two links, and one more for each directory in it.
  struct stat tasks {};
  if (stat("/proc/self/task", &tasks) != 0 || tasks.st_nlink <= 2) return std::nullopt;
  return tasks.st_nlink - 2;
}

}  // namespace softhca::os
