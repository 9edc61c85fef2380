#pragma once

#include "report/helper_library.h"

namespace softhca::report {

struct Helper {
  decltype(&softhca_symbolize) symbolize;
  decltype(&softhca_hash) hash;
};

// Loads it on first use, which must not be under a lock that a library's constructor might want. Throws SetupError.
const Helper& helper();

}  // namespace softhca::report
