#include "os/error.h"

#include <sys/uio.h>
#include <unistd.h>

#include <array>

namespace softhca::os {

void fail(int code) { throw std::system_error(code, std::generic_category()); }

void fail_setup(const std::string& message) {
  const int code = errno;
  throw SetupError(code, message + ": " + std::generic_category().message(code));
}

void warn(std::string_view message) noexcept {
  const auto part = [](std::string_view text) { return iovec{const_cast<char*>(text.data()), text.size()}; };
  const std::array line{part("softhca: "), part(message), part("\n")};
  [[maybe_unused]] const ssize_t written = writev(STDERR_FILENO, line.data(), line.size());
}

}  // namespace softhca::os
