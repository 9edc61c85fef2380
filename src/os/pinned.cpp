#include "os/pinned.h"

#include <dirent.h>
#include <fcntl.h>
#include <linux/capability.h>
#include <sys/syscall.h>

#include <algorithm>
#include <array>
#include <memory>
#include <string_view>

#include "os/fd.h"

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

bool may_lock_any_amount() {
  __user_cap_header_struct header{.version = _LINUX_CAPABILITY_VERSION_3};
  std::array<__user_cap_data_struct, _LINUX_CAPABILITY_U32S_3> sets{};
  return syscall(SYS_capget, &header, sets.data()) == 0 && (sets[0].effective & CAP_TO_MASK(CAP_IPC_LOCK)) != 0;
}

bool has_io_uring() {
  const std::unique_ptr<DIR, int (*)(DIR*)> descriptors(opendir("/proc/self/fd"), closedir);
  if (!descriptors) return false;
  while (const dirent* entry = readdir(descriptors.get())) {
    std::array<char, 32> target{};
    const ssize_t length = readlinkat(dirfd(descriptors.get()), entry->d_name, target.data(), target.size());
    if (length > 0 && std::string_view(target.data(), length) == "anon_inode:[io_uring]") return true;
  }
  return false;
}

}  // namespace

// io_uring does not count the pages of a process that has CAP_IPC_LOCK.
bool may_have_pinned_pages() { return counts_pinned_pages() || (may_lock_any_amount() && has_io_uring()); }

}  // namespace softhca::os
