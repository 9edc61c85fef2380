// Makes madvise and mremap treat adopted pages as the anonymous ones that the program takes them for.
// These run inside allocators, so they take no lock and allocate nothing: they ask the kernel what is mapped.
#pragma once

#include <optional>

#include "os/pages.h"

namespace softhca::fabric {

void note_adopted(os::Range pages);

// Does what the kernel would leave undone, and returns the advice to pass on to it.
int prepare_advice(os::Range range, int advice);

// Nothing, if the call is the kernel's to make. Otherwise the new address, or 0 with errno set.
std::optional<uintptr_t> remap_adopted(os::Range from, size_t length, int flags, uintptr_t to);

}  // namespace softhca::fabric
