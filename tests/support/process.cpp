#include "support/process.h"

#include <fcntl.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <string>
#include <vector>

#include "support/memory.h"

namespace softhca::test {
namespace {

std::set<int> numbers_in(const char* directory) {
  std::set<int> numbers;
  for (const auto& entry : std::filesystem::directory_iterator(directory)) {
    numbers.insert(std::stoi(entry.path().filename()));
  }
  return numbers;
}

}  // namespace

int intended_tier() {
  const char* tier = std::getenv("SOFTHCA_TEST_TIER");
  return tier == nullptr ? 0 : std::stoi(tier);
}

bool is_adopted(const void* address) {
  const auto wanted = reinterpret_cast<uintptr_t>(address);
  std::ifstream maps("/proc/self/maps");
  uintptr_t start = 0;
  uintptr_t end = 0;
  char dash = 0;
  for (std::string rest; std::getline(maps >> std::hex >> start >> dash >> end, rest);) {
    if (start <= wanted && wanted < end) {
      return rest.starts_with(" rw-s") && rest.find("/memfd:softhca-pages") != std::string::npos;
    }
  }
  return false;
}

bool has_mapping(std::string_view name) {
  std::string maps;
  std::getline(std::ifstream("/proc/self/maps"), maps, '\0');
  return maps.find(name) != std::string::npos;
}

size_t resident_pages(std::span<uint8_t> pages) {
  std::vector<uint8_t> states(pages.size() / kPage);
  must(mincore(pages.data(), pages.size(), states.data()), "mincore");
  return std::count_if(states.begin(), states.end(), [](uint8_t state) { return (state & 1) != 0; });
}

size_t thread_count() { return numbers_in("/proc/self/task").size(); }

std::set<int> open_descriptors() {
  std::set<int> descriptors = numbers_in("/proc/self/fd");
  // The listing had a descriptor of its own.
  std::erase_if(descriptors, [](int descriptor) { return fcntl(descriptor, F_GETFD) < 0; });
  return descriptors;
}

bool is_asleep(int thread_id) {
  std::string status;
  std::getline(std::ifstream("/proc/self/task/" + std::to_string(thread_id) + "/stat"), status);
  return status.find(") S ") != std::string::npos;
}

}  // namespace softhca::test
