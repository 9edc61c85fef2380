#include "scale/shortages.h"

#include <fcntl.h>

#include <fstream>

namespace softhca::test {

LoweredLimit::LoweredLimit(int resource, rlim_t limit) : resource_(resource) {
  must(getrlimit(resource, &before_), "getrlimit");
  const rlimit lowered{limit, before_.rlim_max};
  must(setrlimit(resource, &lowered), "setrlimit");
}

LoweredLimit::~LoweredLimit() { setrlimit(resource_, &before_); }

// The stack has the room that it was given at exec, so it need not grow.
LoweredLimit no_address_space() { return {RLIMIT_AS, 0}; }

// Messages still fit in a file that takes the output.
LoweredLimit no_file_size() { return {RLIMIT_FSIZE, 64 * kKiB}; }

LoweredLimit only_descriptors(int free) {
  int limit = 0;
  while (fcntl(limit, F_GETFD) >= 0 || free-- > 0) ++limit;
  return {RLIMIT_NOFILE, static_cast<rlim_t>(limit)};
}

size_t max_map_count() {
  size_t count = 0;
  std::ifstream("/proc/sys/vm/max_map_count") >> count;
  return count;
}

NoMappings::NoMappings() : pages_((max_map_count() + 2) * kPage, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE) {
  // Each page in turn is split from the rest, and differs from the page before it.
  size_t page = 0;
  while (mprotect(pages_.data() + page * kPage, kPage, page % 2 == 0 ? PROT_NONE : PROT_READ) == 0) ++page;
  if (errno != ENOMEM) fail(errno, "mprotect");
  // mmap allows one more than a split does. Shared memory merges with no neighbour.
  if (munmap(pages_.data() + pages_.size() - kPage, kPage) != 0) fail(errno, "munmap");
  const int flags = MAP_SHARED | MAP_ANONYMOUS | MAP_FIXED;
  if (mmap(pages_.data() + pages_.size() - kPage, kPage, PROT_NONE, flags, -1, 0) == MAP_FAILED) fail(errno, "mmap");
}

}  // namespace softhca::test
