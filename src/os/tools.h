// What the program's own debugging tools must be told, so that a correct program gets no report from them.
#pragma once

#include <valgrind/memcheck.h>

#include <cstddef>

// Null unless ThreadSanitizer is in the process.
extern "C" {
[[gnu::weak, gnu::visibility("default")]] void __tsan_acquire(void* address);
[[gnu::weak, gnu::visibility("default")]] void __tsan_release(void* address);
[[gnu::weak, gnu::visibility("default")]] void AnnotateIgnoreWritesBegin(const char* file, int line);
[[gnu::weak, gnu::visibility("default")]] void AnnotateIgnoreWritesEnd(const char* file, int line);
}

namespace softhca::os {

inline bool under_valgrind() { return RUNNING_ON_VALGRIND != 0; }

// Memcheck sees no store by another process, and would call such bytes uninitialised.
inline void mark_defined(const void* address, size_t length) {
  VALGRIND_MAKE_MEM_DEFINED_IF_ADDRESSABLE(address, length);
}

// For a system call that does an adapter's work. Sending padding bytes is no error on hardware.
class HiddenFromValgrind {
 public:
  HiddenFromValgrind() { VALGRIND_DISABLE_ERROR_REPORTING; }
  HiddenFromValgrind(const HiddenFromValgrind&) = delete;
  HiddenFromValgrind& operator=(const HiddenFromValgrind&) = delete;
  ~HiddenFromValgrind() { VALGRIND_ENABLE_ERROR_REPORTING; }
};

inline bool under_tsan() { return __tsan_acquire != nullptr; }

// ThreadSanitizer sees an uninstrumented library's calls to memcpy and free, but not the atomics that order them.
class HiddenFromTsan {
 public:
  // What stands for an adapter's DMA is hidden even in an instrumented build: it is ordered by way of another process.
  explicit HiddenFromTsan(bool is_dma = false) : hides_(is_dma ? under_tsan() : hides()) {
    if (hides_) [[unlikely]]
      AnnotateIgnoreWritesBegin(nullptr, 0);
  }
  HiddenFromTsan(const HiddenFromTsan&) = delete;
  HiddenFromTsan& operator=(const HiddenFromTsan&) = delete;
  ~HiddenFromTsan() {
    if (hides_) [[unlikely]]
      AnnotateIgnoreWritesEnd(nullptr, 0);
  }

 private:
#ifdef __SANITIZE_THREAD__
  static bool hides() { return false; }
#else
  static bool hides() { return under_tsan(); }
#endif

  bool hides_;
};

// A post happens before the completions that it leads to, even by way of another process. No tool can see that.
inline char traffic_token;

inline void note_post() {
  if (under_tsan()) [[unlikely]]
    __tsan_release(&traffic_token);
}

inline void note_completion() {
  if (under_tsan()) [[unlikely]]
    __tsan_acquire(&traffic_token);
}

}  // namespace softhca::os
