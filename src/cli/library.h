#pragma once

#include <filesystem>
#include <string>
#include <string_view>

namespace softhca::cli {

// The library that was installed with this command. Throws if it is missing, or if LD_PRELOAD cannot name it.
std::filesystem::path find_library();

// The LD_PRELOAD list `preload` with `library` at its end, and with no other copy of softhca in it.
std::string with_library(std::string_view preload, const std::filesystem::path& library);

}  // namespace softhca::cli
