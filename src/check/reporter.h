#pragma once

#include <functional>
#include <map>
#include <mutex>

#include "report/journal.h"
#include "report/ledger.h"
#include "report/suppressions.h"

namespace softhca::check {

using report::Ledger;
using report::Severity;
using report::StackId;

// Findings are repeats of one another if all of this is the same.
struct Sighting {
  std::string_view id;
  Severity severity;
  uint32_t cause;  // tells apart what one id finds
  StackId stack;

  auto operator<=>(const Sighting&) const = default;
};

struct Description {
  struct Place {
    std::string title;
    const Ledger* ledger;
    StackId stack;
  };

  // A stack that is not known is left out.
  Description& at(std::string title, StackId stack, const Ledger* ledger = &Ledger::own()) {
    if (ledger != nullptr && stack != 0) places.push_back({std::move(title), ledger, stack});
    return *this;
  }

  std::string message;
  std::string cure;
  std::vector<Place> places;
};

// Prints findings, writes them to the report and the journals, and counts their repeats.
class Reporter {
 public:
  Reporter();

  // `describe` is called the first time only.
  void report(const Sighting& sighting, const std::function<Description()>& describe);
  void print_repeats();
  [[nodiscard]] const report::Journal& journal() const { return journal_; }

  // For <softhca/testing.h>. An empty id stands for all.
  uint64_t count(std::string_view id);
  std::string json_at(size_t index);
  void forget();

 private:
  void publish(const report::Finding& finding, const std::string& json);

  struct Tally {
    uint64_t times;
    bool is_suppressed;
    std::string place;
  };

  report::Journal journal_;
  std::string report_path_;
  bool halts_;
  report::Suppressions suppressions_;
  std::mutex mutex_;  // two threads must not both take a finding for the first
  std::map<Sighting, Tally> tallies_;
  std::vector<std::string> printed_;
};

}  // namespace softhca::check
