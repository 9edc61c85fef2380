#pragma once

namespace softhca::os {

// Whether the kernel or a device may be holding on to some of this process's pages, as for direct I/O that is in
// flight. If such a page were moved, they would go on using the old one.
bool may_have_pinned_pages() noexcept;

}  // namespace softhca::os
