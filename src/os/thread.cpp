#include "os/thread.h"

#include <pthread.h>
#include <sys/stat.h>

namespace softhca::os {

SignalBlock::SignalBlock() {
  sigset_t all;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &previous_);
}

SignalBlock::~SignalBlock() { pthread_sigmask(SIG_SETMASK, &previous_, nullptr); }

CancellationBlock::CancellationBlock() { pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &previous_); }

CancellationBlock::~CancellationBlock() { pthread_setcancelstate(previous_, nullptr); }

std::optional<unsigned> thread_count() {
  // A directory has two links, and one more for each directory in it.
  struct stat tasks {};
  if (stat("/proc/self/task", &tasks) != 0 || tasks.st_nlink <= 2) return std::nullopt;
  return tasks.st_nlink - 2;
}

}  // namespace softhca::os
