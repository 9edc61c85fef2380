#include "os/own_memory.h"

#include <fcntl.h>

namespace softhca::os {

OwnMemory::OwnMemory()
    : file_(set_aside(Fd(open("/proc/thread-self/mem", O_RDWR | O_CLOEXEC)))),
      inode_(file_ ? refer_to(file_.get()).inode : 0) {}

bool OwnMemory::is_open() const { return still_refers({file_.get(), inode_}); }

bool OwnMemory::read(uintptr_t address, uintptr_t to, size_t length) const {
  return is_open() && read_at(file_.get(), address, to, length);
}

bool OwnMemory::write(uintptr_t address, uintptr_t from, size_t length) const {
  return is_open() && write_at(file_.get(), address, from, length);
}

}  // namespace softhca::os
