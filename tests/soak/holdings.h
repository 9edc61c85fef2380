#pragma once

// What must not grow as peers come and go.

#include <cstddef>
#include <cstdint>
#include <map>
#include <string>

namespace softhca::test {

// The `softhca` command of this build.
std::string softhca_command();

// What `softhca status` counts on this fabric: its processes, and the entries in use of each adapter's tables.
std::map<std::string, uint64_t> fabric_holdings();

struct ProcessHoldings {
  size_t descriptors = 0;  // Other than pipes.
  size_t pipes = 0;
  size_t mapped_files = 0;  // Of softhca's.

  static ProcessHoldings now();
};

}  // namespace softhca::test
