#include "scale/heap.h"

#include <atomic>
#include <cerrno>
#include <cstdint>

// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming): glibc's names for its own allocator
extern "C" {
void* __libc_malloc(size_t size);
void* __libc_calloc(size_t count, size_t size);
void* __libc_realloc(void* block, size_t size);
void* __libc_memalign(size_t alignment, size_t size);
void __libc_free(void* block);
}
// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming)

namespace softhca::test {
namespace {

std::atomic<ptrdiff_t> blocks;
std::atomic<bool> heap_is_empty;
thread_local size_t ration = SIZE_MAX;

bool may_allocate() {
  if (heap_is_empty || ration == 0) {
    errno = ENOMEM;
    return false;
  }
  --ration;
  return true;
}

void* counted(void* block) {
  if (block != nullptr) ++blocks;
  return block;
}

}  // namespace

ptrdiff_t heap_blocks() { return blocks; }

HeapRation::HeapRation(size_t granted) { ration = granted; }
HeapRation::~HeapRation() { ration = SIZE_MAX; }

EmptyHeap::EmptyHeap() { heap_is_empty = true; }
EmptyHeap::~EmptyHeap() { heap_is_empty = false; }

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
extern "C" {

void* malloc(size_t size) noexcept { return may_allocate() ? counted(__libc_malloc(size)) : nullptr; }

void* calloc(size_t count, size_t size) noexcept {
  return may_allocate() ? counted(__libc_calloc(count, size)) : nullptr;
}

void* aligned_alloc(size_t alignment, size_t size) noexcept {
  return may_allocate() ? counted(__libc_memalign(alignment, size)) : nullptr;
}

void* realloc(void* block, size_t size) noexcept {
  if (block == nullptr) return malloc(size);
  return may_allocate() ? __libc_realloc(block, size) : nullptr;
}

void free(void* block) noexcept {
  if (block != nullptr) --blocks;
  __libc_free(block);
}
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)

}  // namespace softhca::test
