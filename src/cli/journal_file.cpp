#include "cli/journal_file.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>

#include <filesystem>
#include <fstream>
#include <sstream>

#include "fabric/local/directory.h"
#include "os/error.h"
#include "os/variable.h"

namespace softhca::cli {
namespace {

constexpr std::string_view kJournalPrefix = ".journal-";

// Those of launchers that were killed.
void remove_abandoned_journals(const std::string& directory) {
  for (const auto& entry : std::filesystem::directory_iterator(directory)) {
    if (!entry.path().filename().native().starts_with(kJournalPrefix)) continue;
    const os::Fd file(open(entry.path().c_str(), O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC));
    if (file && flock(file.get(), LOCK_EX | LOCK_NB) == 0) unlink(entry.path().c_str());
  }
}

}  // namespace

JournalFile::JournalFile() {
  const std::string directory = fabric::runtime_directory();
  remove_abandoned_journals(directory);
  // Another launcher may remove it before it is locked.
  for (struct stat status{}; status.st_nlink == 0; os::checked(fstat(file_.get(), &status))) {
    path_ = directory + '/' + std::string(kJournalPrefix) + "XXXXXX";
    file_ = os::Fd(mkostemp(path_.data(), O_CLOEXEC));
    if (!file_ || flock(file_.get(), LOCK_EX) != 0) os::fail_setup("cannot create " + path_);
  }
}

Variable JournalFile::variable() const {
  const std::string outer = os::variable(report::kJournalVariable);
  return {report::kJournalVariable, outer.empty() ? path_ : outer + '\n' + path_};
}

std::vector<report::Entry> JournalFile::read() const {
  return report::parse_journal((std::ostringstream() << std::ifstream(path_).rdbuf()).str());
}

}  // namespace softhca::cli
