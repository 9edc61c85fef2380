#include "os/pinned.h"

#include <fcntl.h>

#include <algorithm>
#include <array>
#include <string_view>

#include "os/file.h"
#include "os/memlock.h"

namespace softhca::os {
namespace {

bool counts_pinned_pages() {
  constexpr std::string_view kField = "\nVmPin:";
  std::array<char, 8192> buffer{};
  const Fd file(open("/proc/self/status", O_RDONLY | O_CLOEXEC));
  const std::string_view status(buffer.data(), std::max<ssize_t>(read(file.get(), buffer.data(), buffer.size()), 0));
  const size_t field = status.find(kField);
  if (field == std::string_view::npos) return false;
  const size_t value = status.find_first_not_of(" \t", field + kField.size());
  return value != std::string_view::npos && status[value] != '0';
}

bool has_io_uring() {
  const std::string directory = "/proc/self/fd/";
  for (const std::string& name : list_directory(directory)) {
    std::array<char, 32> target{};
    const ssize_t length = readlink((directory + name).c_str(), target.data(), target.size());
    if (length > 0 && std::string_view(target.data(), length) == "anon_inode:[io_uring]") return true;
  }
  return false;
}

}  // namespace

// io_uring does not count the pages of a process that has CAP_IPC_LOCK.
bool may_have_pinned_pages() { return counts_pinned_pages() || (has_ipc_lock() && has_io_uring()); }

}  // namespace softhca::os
