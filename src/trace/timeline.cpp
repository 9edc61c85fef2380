#include "trace/timeline.h"

#include <fcntl.h>
#include <sys/file.h>

#include "adapter/units.h"
#include "os/error.h"
#include "os/file.h"
#include "os/thread.h"
#include "os/variable.h"

namespace softhca::trace {

Timeline::Timeline()
    : path_(os::variable("SOFTHCA_TRACE")),
      limit_(adapter::parse_size(os::variable("SOFTHCA_TRACE_LIMIT", std::to_string(kDefaultLimit).c_str()))) {}

bool Timeline::add(std::string_view events) {
  constexpr size_t kMostPending = 32 << 10;
  const std::lock_guard lock(mutex_);
  const bool is_first = pending_.empty();
  pending_ += events;
  if (pending_.size() >= kMostPending) write();
  return is_first;
}

void Timeline::flush() {
  const std::lock_guard lock(mutex_);
  write();
}

void Timeline::write() {
  const std::string events = std::exchange(pending_, {});
  if (events.empty() || is_full_) return;
  const os::CancellationBlock uncancellable;
  const int error = errno;
  const os::Fd file(open(path_.c_str(), O_WRONLY | O_APPEND | O_CLOEXEC));
  // Two processes must not both find room for the last bytes. The launchers have another kind of lock on the file.
  struct flock lock {
    .l_type = F_WRLCK
  };
  const bool is_open = file && fcntl(file.get(), F_OFD_SETLKW, &lock) == 0;
  const bool fits = is_open && os::file_size(file.get()) + events.size() + kClosing.size() <= limit_;
  if (!fits || ::write(file.get(), events.data(), events.size()) != static_cast<ssize_t>(events.size())) {
    is_full_ = true;
    os::warn(is_open && !fits
                 ? fmt::format("the trace has reached {}, and process {} adds no more to it (see --trace-limit)",
                               adapter::format_size(limit_), getpid())
                 : fmt::format("cannot write to {:?}: {}", path_, std::generic_category().message(errno)));
  }
  // A child that was forked meanwhile would keep the lock.
  lock.l_type = F_UNLCK;
  fcntl(file.get(), F_OFD_SETLK, &lock);
  errno = error;
}

}  // namespace softhca::trace
