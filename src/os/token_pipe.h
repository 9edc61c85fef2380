#pragma once

#include <cstdint>
#include <optional>

#include "os/file.h"

namespace softhca::os {

// A pipe of 32-bit tokens. The program gets the reading end, and decides whether it blocks; the other descriptor is
// ours and never does. That one is open for reading too, so that no write raises SIGPIPE.
class TokenPipe {
 public:
  TokenPipe();

  [[nodiscard]] int program_fd() const { return program_end_.get(); }
  [[nodiscard]] const FileRef& ref() const { return ref_; }

  static bool put(int fd, uint32_t token);
  bool put(uint32_t token) { return put(own_end_.get(), token); }
  std::optional<uint32_t> take();

  static Fd open_for_putting(pid_t pid, const FileRef& pipe);

 private:
  Fd program_end_;
  Fd own_end_;
  FileRef ref_{};
};

}  // namespace softhca::os
