// The two libc calls that would behave differently on adopted pages.
#include <dlfcn.h>
#include <sys/mman.h>

#include <cstdarg>

#include "fabric/local/adopted_calls.h"
#include "preload/abi.h"

namespace softhca::preload {
namespace {

// Whoever is behind us, who may hook these too. Null in a call from an allocator that starts before we do.
decltype(&::madvise) next_madvise = nullptr;
decltype(&::mremap) next_mremap = nullptr;

// Not on first use: dlsym may allocate, and these are called from inside allocators.
[[gnu::constructor]] void find_next_hooks() {
  next_madvise = reinterpret_cast<decltype(&::madvise)>(dlsym(RTLD_NEXT, "madvise"));
  next_mremap = reinterpret_cast<decltype(&::mremap)>(dlsym(RTLD_NEXT, "mremap"));
}

os::Range range_of(void* address, size_t length) { return {os::address_of(address), os::address_of(address) + length}; }

}  // namespace

SOFTHCA_EXPORT int madvise(void* address, size_t length, int advice) noexcept {
  const os::Range range = range_of(address, length);
  if (next_madvise == nullptr) return os::advise_pages(range, advice) ? 0 : -1;
  return next_madvise(address, length, fabric::prepare_advice(range, advice));
}

SOFTHCA_EXPORT void* mremap(void* address, size_t length, size_t new_length, int flags, ...) noexcept {
  void* to = nullptr;
  if ((flags & (MREMAP_FIXED | MREMAP_DONTUNMAP)) != 0) {
    va_list arguments;
    va_start(arguments, flags);
    to = va_arg(arguments, void*);
    va_end(arguments);
  }
  const os::Range from = range_of(address, length);
  const std::optional<uintptr_t> done = fabric::remap_adopted(from, new_length, flags, os::address_of(to));
  if (!done && next_mremap != nullptr) return next_mremap(address, length, new_length, flags, to);
  const uintptr_t result = done ? *done : os::remap_pages(from, new_length, flags, os::address_of(to));
  return result == 0 ? MAP_FAILED : os::pointer_to(result);
}

}  // namespace softhca::preload
