#pragma once

#include "os/file.h"

namespace softhca::os {

// This process's memory as a debugger sees it: private pages can be read and written whatever their protection.
class OwnMemory {
 public:
  // It opens /proc/self/mem at once, since that is closed to a process once it has changed its uid.
  OwnMemory();

  // False for pages that are not mapped, for the program's shared ones that are read-only, and where the kernel forbids
  // it.
  [[nodiscard]] bool read(uintptr_t address, uintptr_t to, size_t length) const;
  [[nodiscard]] bool write(uintptr_t address, uintptr_t from, size_t length) const;

  void close_in_child() { file_.reset(); }

 private:
  [[nodiscard]] bool is_open() const;

  Fd file_;
  uint64_t inode_;
};

}  // namespace softhca::os
