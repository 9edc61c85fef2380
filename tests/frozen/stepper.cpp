#include "frozen/stepper.h"

#include <sys/ptrace.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>

#include "support/verbs.h"

namespace softhca::test {
namespace {

// A process that is not traced ignores it.
constexpr int kMark = SIGWINCH;

#ifdef __SANITIZE_ADDRESS__
constexpr auto kStep = PTRACE_SYSCALL;
#else
constexpr auto kStep = PTRACE_SINGLESTEP;
#endif

}  // namespace

void mark_for_stepper() { tgkill(getpid(), gettid(), kMark); }

Stepper::Stepper(pid_t child) : child_(child) { must(ptrace(PTRACE_SEIZE, child, nullptr, nullptr), "ptrace"); }

Stepper::~Stepper() { is_traced_ ? ptrace(PTRACE_DETACH, child_, nullptr, nullptr) : kill(child_, SIGCONT); }

int Stepper::next_signal() const {
  int status = 0;
  if (waitpid(child_, &status, 0) != child_ || !WIFSTOPPED(status)) fail(ESRCH, "waiting for a traced peer");
  return WSTOPSIG(status);
}

void Stepper::run_to_mark() const {
  while (next_signal() != kMark) must(ptrace(PTRACE_CONT, child_, nullptr, nullptr), "ptrace");
}

bool Stepper::step() const {
  must(ptrace(kStep, child_, nullptr, nullptr), "ptrace");
  const int signal = next_signal();
  if (signal != SIGTRAP && signal != kMark) fail(EFAULT, strsignal(signal));
  return signal == SIGTRAP;
}

void Stepper::leave_stopped() {
  must(ptrace(PTRACE_DETACH, child_, nullptr, long{SIGSTOP}), "ptrace");
  is_traced_ = false;
  siginfo_t info{};
  must(waitid(P_PID, child_, &info, WSTOPPED), "waitid");
}

}  // namespace softhca::test
