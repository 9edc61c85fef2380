// Exchanging what is behind a range of this process's pages.
// None of these stores to the heap, which the pages may be part of. Where `fd` is -1 the file has been lost, and the
// pages are read through their mapping.
#pragma once

#include <optional>

#include "os/memory_map.h"

namespace softhca::os {

// How many bytes of the pages are resident or swapped. Nothing, if the kernel does not say.
std::optional<size_t> bytes_in_use(Range pages);

// Puts private anonymous pages into a hole of a file, and maps that in their place. Pages never used stay untouched.
// Another thread's stores to them meanwhile would be lost. False, with nothing changed, on failure.
bool move_into_file(Range pages, int fd, uint64_t offset);

// The reverse, with the same hazard. Each returns whether the file's bytes are no longer needed.
bool move_out_of_file(Mapping pages, int fd);
// The same without the hazard. The pages remain a private mapping of the file.
bool detach_from_file(Mapping pages, int fd);

// A private copy of a shared mapping, at another address. Empty on failure.
Range copy_of(const Mapping& pages, int fd);
// Puts that copy, or without one a copy-on-write view of the file, in the mapping's place.
void replace_with_copy(Mapping pages, int fd, Range copy);

// For pages that the program is giving up. Each returns another address at which they are now, or 0. Their own address
// stays mapped. `take_pages` leaves a private mapping empty, and maps shared pages a second time.
uintptr_t take_pages(const Mapping& pages);
uintptr_t copy_pages(const Mapping& pages);
// Undoes take_pages for a private mapping.
bool put_pages_back(const Mapping& pages, uintptr_t from);

}  // namespace softhca::os
