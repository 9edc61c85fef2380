#pragma once

#include "os/memory_map.h"

namespace softhca::os {

// Throws EFAULT unless all of `bytes` is mapped and readable, and with `write` writable, as pinning it would.
// Returns the size of the smallest pages behind it. Its cost has a bound, however many mappings there are.
size_t check_memory(MemoryMap& map, Range bytes, bool write);

}  // namespace softhca::os
