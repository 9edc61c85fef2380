#pragma once

#include <string>
#include <vector>

#include "cli/settings.h"

namespace softhca::cli {

struct RunOptions {
  Settings settings;
  std::vector<std::string> command;
};

// Becomes the program, so signals, the terminal and the exit status need no forwarding. Returns only if it cannot.
int run(const RunOptions& options);

}  // namespace softhca::cli
