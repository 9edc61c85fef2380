#include "pinning/smaps.h"

#include <fstream>
#include <sstream>

#include "support/memory.h"

namespace softhca::test {

std::string describe_mappings(std::span<const uint8_t> bytes) {
  const uintptr_t begin = reinterpret_cast<uintptr_t>(bytes.data()) / kPage * kPage;
  const uintptr_t end = (reinterpret_cast<uintptr_t>(bytes.data()) + bytes.size() + kPage - 1) / kPage * kPage;
  std::ifstream smaps("/proc/self/smaps");
  std::ostringstream description;
  bool is_within = false;
  for (std::string line; std::getline(smaps, line);) {
    if (is_within && line.starts_with("VmFlags:")) description << line << '\n';
    if (std::isupper(line[0]) != 0) continue;
    char* rest = nullptr;
    const uintptr_t from = std::strtoul(line.c_str(), &rest, 16);
    const uintptr_t to = std::strtoul(rest + 1, &rest, 16);
    if (from >= end) break;
    is_within = to > begin;
    if (is_within) description << std::hex << std::max(from, begin) << '-' << std::min(to, end) << rest << '\n';
  }
  return description.str();
}

}  // namespace softhca::test
