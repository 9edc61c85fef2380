// Tells the checker when pages leave an address. It is a library of its own, preloaded under --check alone, so that no
// other program pays for a hook in free.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <malloc.h>
#include <stdarg.h>
#include <stdint.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

typedef void (*Watcher)(uintptr_t begin, uintptr_t end);
_Atomic Watcher softhca_unmap_watcher;

void __libc_free(void* block);

// glibc gives smaller blocks back to the kernel only with their neighbours.
enum { kLargeBlock = 64 << 10 };

// Not in a constructor, since other libraries' may call us first. dlsym may itself free, so it can come back here.
static void* find_next(void* _Atomic* known, const char* name) {
  static _Thread_local volatile int is_looking;
  if (*known == NULL && !is_looking) {
    is_looking = 1;
    *known = dlsym(RTLD_NEXT, name);
    is_looking = 0;
  }
  return *known;
}

static void* _Atomic next_free;
static void* _Atomic next_realloc;
static void* _Atomic next_mmap;
static void* _Atomic next_munmap;
static void* _Atomic next_mremap;
static void* _Atomic next_madvise;

#define NEXT(name) ((__typeof__(&(name)))find_next(&next_##name, #name))

__attribute__((constructor)) static void find_all(void) {
  (void)(NEXT(free) && NEXT(realloc) && NEXT(mmap) && NEXT(munmap) && NEXT(mremap) && NEXT(madvise));
}

static uintptr_t page_above(uintptr_t address) {
  const uintptr_t mask = (uintptr_t)getpagesize() - 1;
  return (address + mask) & ~mask;
}

static void tell(uintptr_t begin, uintptr_t end) {
  const Watcher watcher = softhca_unmap_watcher;
  const int error = errno;
  if (watcher != NULL && begin < end) watcher(begin, page_above(end));
  errno = error;
}

// glibc's allocator does not call munmap through the loader. Others do.
static size_t size_if_large(void* block) {
  const size_t size = softhca_unmap_watcher != NULL && NEXT(free) == __libc_free ? malloc_usable_size(block) : 0;
  return size >= kLargeBlock ? size : 0;
}

static void tell_if_gone(uintptr_t block, size_t size) {
  if (size == 0) return;
  const int error = errno;
  const uintptr_t page = (uintptr_t)getpagesize();
  uintptr_t kept = block & ~(page - 1);
  uintptr_t gone = (block + size - 1) & ~(page - 1);
  if (syscall(SYS_msync, gone, page, MS_ASYNC) != 0) {
    // The heap is cut from its top, so what remains is at the start.
    while (kept < gone) {
      const uintptr_t middle = kept + (gone - kept) / page / 2 * page;
      if (syscall(SYS_msync, middle, page, MS_ASYNC) == 0) {
        kept = middle + page;
      } else {
        gone = middle;
      }
    }
    tell(gone, block + size);
  }
  errno = error;
}

void free(void* block) {
  const size_t size = size_if_large(block);
  const uintptr_t address = (uintptr_t)block;
  if (NEXT(free) != NULL) NEXT(free)(block);
  tell_if_gone(address, size);
}

void* realloc(void* block, size_t new_size) {
  const size_t size = size_if_large(block);
  const uintptr_t address = (uintptr_t)block;
  void* moved = NEXT(realloc) != NULL ? NEXT(realloc)(block, new_size) : NULL;
  tell_if_gone(address, size);
  return moved;
}

void* mmap(void* address, size_t length, int protection, int flags, int fd, off_t offset) {
  void* mapped = NEXT(mmap) != NULL ? NEXT(mmap)(address, length, protection, flags, fd, offset)
                                    : (void*)syscall(SYS_mmap, address, length, protection, flags, fd, offset);
  if (mapped != MAP_FAILED && (flags & MAP_FIXED) != 0) tell((uintptr_t)mapped, (uintptr_t)mapped + length);
  return mapped;
}

void* mmap64(void* address, size_t length, int protection, int flags, int fd, off64_t offset) {
  return mmap(address, length, protection, flags, fd, offset);
}

// Told beforehand, since afterwards another thread may have registered new pages there.
int munmap(void* address, size_t length) {
  if (page_above((uintptr_t)address) == (uintptr_t)address) tell((uintptr_t)address, (uintptr_t)address + length);
  return NEXT(munmap) != NULL ? NEXT(munmap)(address, length) : (int)syscall(SYS_munmap, address, length);
}

void* mremap(void* address, size_t length, size_t new_length, int flags, ...) {
  va_list arguments;
  va_start(arguments, flags);
  void* to = (flags & (MREMAP_FIXED | MREMAP_DONTUNMAP)) != 0 ? va_arg(arguments, void*) : NULL;
  va_end(arguments);
  void* moved = NEXT(mremap)(address, length, new_length, flags, to);
  if (moved == MAP_FAILED) return moved;
  tell(page_above((uintptr_t)address + (moved == address ? new_length : 0)), (uintptr_t)address + length);
  if ((flags & MREMAP_FIXED) != 0) tell((uintptr_t)moved, (uintptr_t)moved + new_length);
  return moved;
}

int madvise(void* address, size_t length, int advice) {
  const int result = NEXT(madvise) != NULL ? NEXT(madvise)(address, length, advice)
                                           : (int)syscall(SYS_madvise, address, length, advice);
  if (result == 0 && (advice == MADV_DONTNEED || advice == MADV_REMOVE))
    tell((uintptr_t)address, (uintptr_t)address + length);
  return result;
}
