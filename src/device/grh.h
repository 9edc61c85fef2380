#pragma once

#include <array>

#include "device/request.h"

namespace softhca::device {

// The 40 bytes ahead of a datagram that was sent with a global route.
std::array<std::byte, kGrhBytes> make_grh(const Envelope& envelope, const Operation& send);

}  // namespace softhca::device
