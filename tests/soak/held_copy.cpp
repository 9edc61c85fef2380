#include "soak/held_copy.h"

#include <sys/ptrace.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#include "soak/mismatch.h"
#include "support/wait.h"

namespace softhca::test {
namespace {

bool traps(pid_t child, Milliseconds limit) {
  return eventually([&] { return waitpid(child, nullptr, WNOHANG) == child; }, limit);
}

}  // namespace

HeldCopy::HeldCopy(pid_t child)
    : child_(child), is_traced_(ptrace(PTRACE_SEIZE, child, nullptr, long{PTRACE_O_TRACESYSGOOD}) == 0) {
  constexpr int kMostStops = 200;
  if (!is_traced_) return;
  insist(traps(child, kDeadline), "the victim cannot be traced");
  for (int stops = 0; stops < kMostStops && !is_about_to_write(); ++stops) {
    if (ptrace(PTRACE_SYSCALL, child, nullptr, nullptr) != 0) fail(errno, "ptrace");
    // It may be waiting for a lock that one of its stopped threads has.
    if (traps(child, 10 * kWatch)) continue;
    ptrace(PTRACE_INTERRUPT, child, nullptr, nullptr);
    insist(traps(child, kDeadline), "the victim cannot be interrupted");
    return;
  }
}

HeldCopy::~HeldCopy() {
  if (is_traced_) ptrace(PTRACE_DETACH, child_, nullptr, nullptr);
}

bool HeldCopy::is_about_to_write() const {
  __ptrace_syscall_info call{};
  return is_traced_ && ptrace(PTRACE_GET_SYSCALL_INFO, child_, sizeof call, &call) > 0 &&
         call.op == PTRACE_SYSCALL_INFO_ENTRY && call.entry.nr == SYS_process_vm_writev;
}

}  // namespace softhca::test
