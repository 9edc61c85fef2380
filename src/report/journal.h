// How a program's processes tell the launchers above them what has happened. Each launcher has a file, and the
// processes append to all of them at once, so a crash loses nothing.
#pragma once

#include <string>
#include <vector>

namespace softhca::report {

struct Entry {
  enum class Kind : char {
    kError = 'E',     // the id, the message and the place
    kWarning = 'W',   // likewise
    kExpected = 'X',  // the process's findings so far do not count
    kFired = 'F',     // the rule
    kLacks = 'L',     // the feature
    kSite = 'S',      // the fingerprint, the call, its place, and then its frames
    kLeft = 'O',      // how many objects were not destroyed
  };

  Kind kind;
  std::vector<std::string> fields;
  std::string pid;
};

// It lists the files, one to a line.
constexpr const char* kJournalVariable = "SOFTHCA_JOURNAL";

// In one write, so that processes do not interleave. The file is not created. False if that fails.
bool append_to(const std::string& path, std::string_view text);
void write_to_stderr(std::string_view text);

class Journal {
 public:
  Journal();

  [[nodiscard]] bool has_reader() const { return !paths_.empty(); }
  void add(Entry::Kind kind, const std::vector<std::string>& fields = {}) const;

 private:
  std::vector<std::string> paths_;
};

// Without the findings that were expected.
std::vector<Entry> parse_journal(std::string_view text);

}  // namespace softhca::report
