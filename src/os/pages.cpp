#include "os/pages.h"

#include <linux/futex.h>
#include <sys/mman.h>
#include <sys/syscall.h>

#include "os/error.h"

namespace softhca::os {
namespace {

uintptr_t address_or_zero(long result) { return result == -1 ? 0 : result; }

}  // namespace

uintptr_t map_pages(uintptr_t address, size_t length, int protection, int flags, int fd, uint64_t offset) {
  return address_or_zero(syscall(SYS_mmap, address, length, long{protection}, long{flags}, long{fd}, offset));
}

uintptr_t remap_pages(Range from, size_t length, int flags, uintptr_t to) {
  return address_or_zero(syscall(SYS_mremap, from.begin, from.size(), length, long{flags}, to));
}

void unmap_pages(Range range) { syscall(SYS_munmap, range.begin, range.size()); }

bool protect_pages(Range range, int protection) {
  return syscall(SYS_mprotect, range.begin, range.size(), long{protection}) == 0;
}

bool advise_pages(Range range, int advice) {
  return syscall(SYS_madvise, range.begin, range.size(), long{advice}) == 0;
}

bool is_mapped(Range range) { return syscall(SYS_msync, range.begin, range.size(), long{MS_ASYNC}) == 0; }

bool probe_page(uintptr_t address, bool write) {
  // Both operations access one word from inside the kernel. The first adds zero to it atomically.
  const uintptr_t word = round_down(address, sizeof(uint32_t));
  uint32_t unused = 0;
  const long result = write ? syscall(SYS_futex, &unused, FUTEX_WAKE_OP_PRIVATE, 0L, 0L, word,
                                      long{FUTEX_OP(FUTEX_OP_ADD, 0, FUTEX_OP_CMP_LT, 0)})
                            : syscall(SYS_futex, word, FUTEX_CMP_REQUEUE_PRIVATE, 0L, 0L, &unused, 0L);
  return result >= 0 || errno != EFAULT;
}

Window::Window(int fd, uint64_t offset, size_t length) {
  const uintptr_t address = map_pages(0, length, PROT_READ | PROT_WRITE, MAP_SHARED, fd, offset);
  require(address != 0, ENOMEM);
  range_ = {address, address + length};
  advise_pages(range_, MADV_DONTDUMP);
  advise_pages(range_, MADV_DONTFORK);
}

Window::~Window() {
  if (!range_.empty()) unmap_pages(range_);
}

}  // namespace softhca::os
