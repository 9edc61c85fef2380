#include "soak/holdings.h"

#include <sys/stat.h>

#include <cstdio>
#include <filesystem>
#include <fstream>
#include <nlohmann/json.hpp>
#include <set>
#include <sstream>

#include "support/process.h"
#include "support/verbs.h"

namespace softhca::test {

std::string softhca_command() { return std::filesystem::read_symlink("/proc/self/exe").replace_filename("softhca"); }

std::map<std::string, uint64_t> fabric_holdings() {
  const std::string command = "'" + softhca_command() + "' status --json";
  const std::unique_ptr<FILE, int (*)(FILE*)> output(popen(command.c_str(), "re"), pclose);
  if (!output) fail(errno, "popen");
  const nlohmann::json status = nlohmann::json::parse(output.get());
  std::map<std::string, uint64_t> holdings{{"processes", status.at("processes").size()}};
  for (const nlohmann::json& adapter : status.at("adapters")) {
    for (const auto& [name, table] : adapter.at("tables").items()) holdings[name] += table.at("used").get<uint64_t>();
  }
  return holdings;
}

ProcessHoldings ProcessHoldings::now() {
  ProcessHoldings holdings;
  for (const int descriptor : open_descriptors()) {
    struct stat status {};
    if (fstat(descriptor, &status) == 0) ++(S_ISFIFO(status.st_mode) ? holdings.pipes : holdings.descriptors);
  }
  std::set<std::string> inodes;
  std::ifstream maps("/proc/self/maps");
  for (std::string line, word; std::getline(maps, line);) {
    if (line.find("memfd:softhca") == std::string::npos) continue;
    std::istringstream(line) >> word >> word >> word >> word >> word;
    inodes.insert(word);
  }
  holdings.mapped_files = inodes.size();
  return holdings;
}

}  // namespace softhca::test
