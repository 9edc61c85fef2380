#pragma once

#include <valgrind/memcheck.h>

#include <cstddef>

namespace softhca::os {

inline bool under_valgrind() { return RUNNING_ON_VALGRIND != 0; }

// Memcheck sees no store by another process, and would call such bytes uninitialised.
inline void mark_defined(const void* address, size_t length) {
  VALGRIND_MAKE_MEM_DEFINED_IF_ADDRESSABLE(address, length);
}

}  // namespace softhca::os
