// _exit runs no destructor, and a peer on another host may still be owed an acknowledgement.
#include <dlfcn.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "fabric/roce/transmitter.h"
#include "preload/abi.h"

namespace softhca::preload {
namespace {

decltype(&::_exit) next_exit = nullptr;

// Not on first use: _exit is called from signal handlers, and after vfork.
[[gnu::constructor]] void find_next_exit() {
  next_exit = reinterpret_cast<decltype(&::_exit)>(dlsym(RTLD_NEXT, "_exit"));
}

}  // namespace

SOFTHCA_EXPORT void _exit(int status) {  // NOLINT(bugprone-reserved-identifier): it is libc's name
  fabric::roce::Transmitter::release_at_exit();
  if (next_exit != nullptr) next_exit(status);
  for (;;) syscall(SYS_exit_group, status);
}

SOFTHCA_EXPORT void _Exit(int status) noexcept { _exit(status); }  // NOLINT(bugprone-reserved-identifier)

}  // namespace softhca::preload
