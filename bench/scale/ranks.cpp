#include "ranks.h"

#include <sched.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>

#include "../../examples/loopback.h"

namespace softhca::bench {

void take_core(size_t index) {
  // The parent's cores, since this rank may have narrowed its own.
  cpu_set_t cores{};
  if (sched_getaffinity(getppid(), sizeof cores, &cores) != 0) check(errno, "sched_getaffinity");
  index %= CPU_COUNT(&cores);
  size_t seen = 0;
  for (int core = 0; core < CPU_SETSIZE; ++core) {
    if (CPU_ISSET(core, &cores) && seen++ != index) CPU_CLR(core, &cores);
  }
  if (sched_setaffinity(0, sizeof cores, &cores) != 0) check(errno, "sched_setaffinity");
}

void expect(bool holds, const char* what) {
  if (holds) return;
  fprintf(stderr, "expected %s\n", what);
  exit(1);
}

void* map_zeroes(size_t bytes, int sharing) {
  void* pages = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, sharing | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (pages == MAP_FAILED) check(errno, "mmap");
  return pages;
}

Ranks::Ranks(unsigned count) : count_(count), barrier_(shared_array<pthread_barrier_t>(1).data()) {
  pthread_barrierattr_t attributes;
  pthread_barrierattr_init(&attributes);
  pthread_barrierattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
  check(pthread_barrier_init(barrier_, &attributes, count), "pthread_barrier_init");
}

void Ranks::run(const std::function<void(unsigned)>& work) const {
  const pid_t parent = getpid();
  for (unsigned rank = 0; rank < count_; ++rank) {
    const pid_t child = fork();
    if (child < 0) check(errno, "fork");
    if (child != 0) continue;
    expect(prctl(PR_SET_PDEATHSIG, SIGKILL) == 0 && getppid() == parent, "the parent to live");
    work(rank);
    exit(0);
  }
  for (int status = 0; wait(&status) > 0;) {
    if (WIFSIGNALED(status)) psignal(WTERMSIG(status), "a rank ended");
    if (status != 0) exit(1);
  }
}

void Ranks::meet() const { pthread_barrier_wait(barrier_); }

}  // namespace softhca::bench
