#pragma once

#include "os/file.h"
#include "os/segment.h"

namespace softhca::fabric {

// How to reach a member.
struct Contact {
  os::FileRef segment;
  os::FileRef pages;
  os::Offset mailbox;
  uintptr_t header_address;
};

}  // namespace softhca::fabric
