#include "cli/env.h"

#include <fmt/format.h>

#include <string_view>

namespace softhca::cli {
namespace {

std::string shell_quoted(std::string_view text) {
  std::string word = "'";
  for (const char c : text) {
    word += c;
    if (c == '\'') word += "\\''";
  }
  return word + "'";
}

}  // namespace

int env(const EnvOptions& options) {
  for (const Variable& variable : variables_for(options.settings)) {
    fmt::print("export {}={}\n", variable.name, shell_quoted(variable.value));
  }
  return 0;
}

}  // namespace softhca::cli
