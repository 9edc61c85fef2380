#include "cli/input.h"

#include <fmt/format.h>

#include <cerrno>
#include <cstdio>
#include <memory>
#include <system_error>

namespace softhca::cli {

std::string read_text(const std::string& path, size_t most) {
  const std::unique_ptr<FILE, int (*)(FILE*)> opened(path == "-" ? nullptr : std::fopen(path.c_str(), "re"),
                                                     std::fclose);
  FILE* file = path == "-" ? stdin : opened.get();
  std::string text(most + 1, '\0');
  if (file != nullptr) text.resize(std::fread(text.data(), 1, text.size(), file));
  if (file == nullptr || std::ferror(file) != 0) {
    const int error = errno;
    throw std::system_error(error, std::generic_category(), fmt::format("cannot read {:?}", path));
  }
  return text;
}

}  // namespace softhca::cli
