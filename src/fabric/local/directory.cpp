#include "fabric/local/directory.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/file.h>
#include <sys/stat.h>

#include <cstdlib>
#include <memory>
#include <vector>

#include "os/error.h"
#include "os/file.h"

namespace softhca::fabric {
namespace {

constexpr int kOpenDirectory = O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC;

[[noreturn]] void refuse(const std::string& path, std::string_view problem) {
  throw os::SetupError(EACCES,
                       fmt::format("{} {}; remove it, or set SOFTHCA_RUNTIME_DIR to another path", path, problem));
}

// Whoever can enter a fabric's directory can read and write its members' memory.
void check_private(const std::string& path) {
  struct stat status {};
  if (lstat(path.c_str(), &status) != 0) {
    if (errno == ENOENT) return;
    os::fail_setup("cannot examine " + path);
  }
  if (S_ISLNK(status.st_mode)) refuse(path, "is a symbolic link");
  if (!S_ISDIR(status.st_mode)) refuse(path, "is not a directory");
  if (status.st_uid != geteuid()) refuse(path, fmt::format("is owned by another user (uid {})", status.st_uid));
  if ((status.st_mode & ACCESSPERMS) != S_IRWXU) {
    refuse(path, fmt::format("has mode {:04o}, and must have 0700", status.st_mode & ACCESSPERMS));
  }
}

void make_private(const std::string& path) {
  if (mkdir(path.c_str(), S_IRWXU) != 0 && errno != EEXIST) os::fail_setup("cannot create " + path);
  check_private(path);
}

bool has_mode(const os::Fd& file, mode_t mode) {
  struct stat status {};
  return fstat(file.get(), &status) == 0 && (status.st_mode & (S_IFMT | ACCESSPERMS)) == mode;
}

void clear_if_unused(const std::string& path) {
  const os::Fd directory(open(path.c_str(), kOpenDirectory));
  if (!has_mode(directory, S_IFDIR | S_IRWXU)) return;
  // Opening someone's FIFO of that name would block.
  const os::Fd registry(
      openat(directory.get(), Directory::kRegistry.data(), O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC));
  if (!has_mode(registry, S_IFREG | S_IRUSR | S_IWUSR) || flock(registry.get(), LOCK_EX | LOCK_NB) != 0) return;
  // The runtime directory is the user's choice, so only our own names go. The registry marks the rest, and goes last.
  for (const std::string& name : os::list_directory(path)) {
    if (name.starts_with(Directory::kSocketPrefix) || name.starts_with(Directory::kAdapterPrefix)) {
      unlinkat(directory.get(), name.c_str(), 0);
    }
  }
  unlinkat(directory.get(), Directory::kRegistry.data(), 0);
  rmdir(path.c_str());
}

}  // namespace

void check_name(std::string_view what, std::string_view name) {
  constexpr size_t kLongest = 40;
  constexpr std::string_view kAllowed = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789._-";
  if (name.empty() || name.size() > kLongest || name.front() == '.' ||
      name.find_first_not_of(kAllowed) != std::string_view::npos) {
    throw os::SetupError(EINVAL, fmt::format("{:?} is not a {} name: use 1 to {} letters, digits, dots, dashes or "
                                             "underscores, and no dot first",
                                             name, what, kLongest));
  }
}

std::string runtime_directory() {
  const char* chosen = std::getenv("SOFTHCA_RUNTIME_DIR");  // NOLINT(concurrency-mt-unsafe): we never set any
  if (chosen == nullptr || *chosen == '\0') return fmt::format("/tmp/softhca-{}", geteuid());
  std::string path = chosen;
  if (path.front() != '/') {
    throw os::SetupError(EINVAL, fmt::format("SOFTHCA_RUNTIME_DIR must be an absolute path, not {:?}", path));
  }
  // With a slash at the end, lstat would follow a link.
  while (path.size() > 1 && path.back() == '/') path.pop_back();
  return path;
}

Directory::Directory(std::string_view fabric) : root_(runtime_directory()), path_(root_ + '/' + std::string(fabric)) {
  check_name("fabric", fabric);
  make_private(root_);
  check_private(path_);
}

Directory::Gate::Gate(const Directory& directory) : root_(open(directory.root_.c_str(), kOpenDirectory)) {
  if (!root_) os::fail_setup("cannot open " + directory.root_);
  while (flock(root_.get(), LOCK_EX) != 0) {
    if (errno != EINTR) os::fail_setup("cannot lock " + directory.root_);
  }
}

// Closing would not unlock while a child that was forked meanwhile has the descriptor.
Directory::Gate::~Gate() { flock(root_.get(), LOCK_UN); }

void Directory::clear_unused(const Gate& /*held*/) const {
  for (const std::string& name : os::list_directory(root_)) clear_if_unused(root_ + '/' + name);
}

void Directory::create(const Gate& /*held*/) const { make_private(path_); }

}  // namespace softhca::fabric
