// Each of these takes something away from this process, for as long as it lives.
#pragma once

#include <sys/resource.h>

#include <cstddef>

#include "support/memory.h"

namespace softhca::test {

class LoweredLimit {
 public:
  LoweredLimit(int resource, rlim_t limit);
  LoweredLimit(const LoweredLimit&) = delete;
  LoweredLimit& operator=(const LoweredLimit&) = delete;
  ~LoweredLimit();

 private:
  int resource_;
  rlimit before_{};
};

LoweredLimit no_address_space();
LoweredLimit no_file_size();
LoweredLimit only_descriptors(int free);

size_t max_map_count();

// Takes every mapping that vm.max_map_count leaves.
class NoMappings {
 public:
  NoMappings();

 private:
  Pages pages_;
};

}  // namespace softhca::test
