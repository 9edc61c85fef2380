#include "os/wakeup_pipe.h"

#include <fcntl.h>
#include <sys/syscall.h>

#include <array>

#include "os/error.h"
#include "os/token_pipe.h"

namespace softhca::os {

WakeupPipe::WakeupPipe() {
  const TokenPipe pipe;
  pipe_ = set_aside(Fd(checked(fcntl(pipe.ref().fd, F_DUPFD_CLOEXEC, 0))));
}

Fd WakeupPipe::open(pid_t pid, const FileRef& pipe) { return reopen(pid, pipe, O_RDWR | O_NONBLOCK); }

// A full pipe wakes as well.
bool WakeupPipe::wake(int fd) { return TokenPipe::put(fd, 0) || errno == EAGAIN; }

void WakeupPipe::clear() {
  std::array<char, 256> tokens{};
  syscall(SYS_read, long{fd()}, tokens.data(), tokens.size());
}

}  // namespace softhca::os
