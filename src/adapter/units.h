// Numbers with units.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace softhca::adapter {

// Takes "4096", "0x1000", "64K", "32MiB" or "2 GB". K, M, G and T are powers of 1024 however they are spelled.
// Throws InputError.
uint64_t parse_size(std::string_view text);

// "32 MiB", "1.50 GiB", "100 B".
std::string format_size(uint64_t bytes);

}  // namespace softhca::adapter
