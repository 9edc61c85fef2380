#include "cli/library.h"

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <stdexcept>
#include <system_error>

namespace softhca::cli {

std::filesystem::path find_library() {
  const std::filesystem::path prefix = std::filesystem::read_symlink("/proc/self/exe").parent_path().parent_path();
  std::filesystem::path library = prefix / SOFTHCA_LIBRARY_DIR / "libsofthca.so";
  if (access(library.c_str(), R_OK) != 0) {
    const int error = errno;
    throw std::system_error(error, std::generic_category(),
                            fmt::format("the installation is incomplete: cannot read {:?}", library.native()));
  }
  // The loader splits the list at spaces and colons and expands $LIB and the like. It has no way to quote them.
  if (library.native().find_first_of(" :$") != std::string::npos) {
    throw std::runtime_error(fmt::format(
        "LD_PRELOAD cannot name {:?}; install softhca under a prefix with no space, colon or dollar sign in it",
        library.native()));
  }
  return library;
}

std::string with_library(std::string_view preload, const std::filesystem::path& library) {
  std::string list;
  while (!preload.empty()) {
    const std::string_view entry = preload.substr(0, preload.find_first_of(" :"));
    preload.remove_prefix(std::min(entry.size() + 1, preload.size()));
    if (!entry.empty() && std::filesystem::path(entry).filename() != library.filename()) {
      list.append(entry).push_back(':');
    }
  }
  // Last, because a sanitizer's runtime or a tracer that the user preloads must see calls before we do.
  return list + library.native();
}

}  // namespace softhca::cli
