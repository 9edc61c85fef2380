#pragma once

#include <string>

namespace softhca::cli {

// At most `most` + 1 bytes, so that the reader can tell that it is too long. "-" is the standard input.
std::string read_text(const std::string& path, size_t most);

}  // namespace softhca::cli
