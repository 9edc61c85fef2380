// This program's malloc, which softhca calls too. It counts blocks, and can be made to fail.
#pragma once

#include <cstddef>

namespace softhca::test {

ptrdiff_t heap_blocks();

// While it lives, this thread gets `granted` more blocks and then none.
class HeapRation {
 public:
  explicit HeapRation(size_t granted);
  HeapRation(const HeapRation&) = delete;
  HeapRation& operator=(const HeapRation&) = delete;
  ~HeapRation();
};

// While it lives, no thread gets any.
class EmptyHeap {
 public:
  EmptyHeap();
  EmptyHeap(const EmptyHeap&) = delete;
  EmptyHeap& operator=(const EmptyHeap&) = delete;
  ~EmptyHeap();
};

}  // namespace softhca::test
