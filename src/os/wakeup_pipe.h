#pragma once

#include "os/file.h"

namespace softhca::os {

// Ends a thread's wait. Another process opens it once, through /proc as it could not an eventfd, and from then on needs
// neither a path nor a permission. Each descriptor is open for reading too, so that no write raises SIGPIPE.
class WakeupPipe {
 public:
  WakeupPipe();

  [[nodiscard]] int fd() const { return pipe_.get(); }
  static Fd open(pid_t pid, const FileRef& pipe);

  static bool wake(int fd);
  void clear();
  void close() { pipe_.reset(); }

 private:
  Fd pipe_;
};

}  // namespace softhca::os
