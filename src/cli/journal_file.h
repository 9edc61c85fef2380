#pragma once

#include "cli/settings.h"
#include "os/fd.h"
#include "report/journal.h"

namespace softhca::cli {

// The file through which the processes below this one say what has happened to them.
class JournalFile {
 public:
  JournalFile();
  JournalFile(const JournalFile&) = delete;
  JournalFile& operator=(const JournalFile&) = delete;
  ~JournalFile() { unlink(path_.c_str()); }

  [[nodiscard]] Variable variable() const;
  [[nodiscard]] std::vector<report::Entry> read() const;

 private:
  std::string path_;
  os::Fd file_;  // locked, so that another launcher does not take it for abandoned
};

}  // namespace softhca::cli
