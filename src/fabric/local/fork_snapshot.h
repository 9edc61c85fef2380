#pragma once

#include <span>

#include "os/memory_map.h"

namespace softhca::fabric {

// Private copies of the adopted pages, for a child to have in their place.
// Its list is not on the heap: a buffer that was freed while registered puts the heap itself among those pages.
class ForkSnapshot {
 public:
  void take(os::MemoryMap& map, int fd, uint64_t inode);
  void discard();
  void restore(int fd);

 private:
  struct Entry {
    os::Mapping pages;
    os::Range copy;
  };

  void free_list();

  os::Range list_;
  std::span<Entry> entries_;
};

}  // namespace softhca::fabric
