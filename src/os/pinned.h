#pragma once

namespace softhca::os {

// Whether the kernel may be holding on to some of this process's pages, as it does for io_uring's registered buffers.
// If such a page were moved, the kernel would go on using the old one.
bool may_have_pinned_pages();

}  // namespace softhca::os
