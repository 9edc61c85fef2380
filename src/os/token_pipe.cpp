#include "os/token_pipe.h"

#include <fcntl.h>
#include <sys/syscall.h>

#include <array>
#include <string>

#include "os/error.h"

namespace softhca::os {

TokenPipe::TokenPipe() {
  std::array<int, 2> ends{};
  checked(pipe2(ends.data(), O_CLOEXEC));
  program_end_ = Fd(ends[0]);
  close(ends[1]);
  const std::string path = "/proc/thread-self/fd/" + std::to_string(ends[0]);
  own_end_ = set_aside(Fd(open(path.c_str(), O_RDWR | O_NONBLOCK | O_CLOEXEC)));
  if (!own_end_ && errno == ENOENT) fail_setup("/proc must be mounted: cannot open " + path);
  ref_ = refer_to(checked(own_end_.get()));
}

// Not libc's write and read, which are cancellation points.
bool TokenPipe::put(int fd, uint32_t token) { return syscall(SYS_write, long{fd}, &token, sizeof token) > 0; }

std::optional<uint32_t> TokenPipe::take() {
  uint32_t token = 0;
  return syscall(SYS_read, long{own_end_.get()}, &token, sizeof token) > 0 ? std::optional(token) : std::nullopt;
}

Fd TokenPipe::open_for_putting(pid_t pid, const FileRef& pipe) {
  return set_aside(reopen(pid, pipe, O_RDWR | O_NONBLOCK));
}

}  // namespace softhca::os
