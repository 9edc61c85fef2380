#pragma once

#include <cstdint>
#include <span>
#include <string>

namespace softhca::test {

// For each mapping's part within those bytes' pages: its range, permissions, offset, file and VmFlags.
std::string describe_mappings(std::span<const uint8_t> bytes);

}  // namespace softhca::test
