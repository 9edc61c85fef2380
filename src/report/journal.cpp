#include "report/journal.h"

#include <fcntl.h>

#include "adapter/text.h"
#include "os/fd.h"
#include "os/variable.h"
#include "report/finding.h"

namespace softhca::report {

bool append_to(const std::string& path, std::string_view text) {
  const os::Fd file(open(path.c_str(), O_WRONLY | O_APPEND | O_CLOEXEC | O_NOCTTY));
  return file && write(file.get(), text.data(), text.size()) == static_cast<ssize_t>(text.size());
}

void write_to_stderr(std::string_view text) {
  [[maybe_unused]] const ssize_t written = write(STDERR_FILENO, text.data(), text.size());
}

Journal::Journal() {
  const std::string list = os::variable(kJournalVariable);
  for (const std::string_view path : adapter::split(list, '\n')) paths_.emplace_back(path);
}

void Journal::add(Entry::Kind kind, const std::vector<std::string>& fields) const {
  std::string line = static_cast<char>(kind) + ('\t' + std::to_string(getpid()));
  for (const std::string& field : fields) line += '\t' + printable(field);
  // A launcher that has ended has removed its file.
  for (const std::string& path : paths_) append_to(path, line + '\n');
}

std::vector<Entry> parse_journal(std::string_view text) {
  constexpr size_t kMostFields = 3;
  std::vector<Entry> entries;
  for (const std::string_view line : adapter::split(text, '\n')) {
    const std::vector<std::string_view> words = adapter::split(line, '\t');
    if (words.size() < 2 || words[0].empty()) continue;
    Entry entry{static_cast<Entry::Kind>(words[0].front()), {words.begin() + 2, words.end()}, std::string(words[1])};
    entry.fields.resize(std::max(entry.fields.size(), kMostFields));
    if (entry.kind == Entry::Kind::kExpected) {
      std::erase_if(entries, [&](const Entry& one) {
        return one.pid == entry.pid && (one.kind == Entry::Kind::kError || one.kind == Entry::Kind::kWarning);
      });
    } else {
      entries.push_back(std::move(entry));
    }
  }
  return entries;
}

}  // namespace softhca::report
