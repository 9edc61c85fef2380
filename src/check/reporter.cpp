#include "check/reporter.h"

#include <fmt/core.h>

#include <csignal>

#include "adapter/text.h"
#include "device/observer.h"
#include "os/error.h"
#include "os/thread.h"
#include "os/variable.h"

namespace softhca::check {
namespace {

using JournalKind = report::Entry::Kind;

// The progress thread blocks every signal.
void trap() {
  sigset_t only{};
  sigset_t before{};
  sigemptyset(&only);
  sigaddset(&only, SIGTRAP);
  pthread_sigmask(SIG_UNBLOCK, &only, &before);
  raise(SIGTRAP);
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
}

}  // namespace

Reporter::Reporter() : report_path_(os::variable("SOFTHCA_REPORT")), halts_(!os::variable("SOFTHCA_HALT").empty()) {
  if (const std::string path = os::variable("SOFTHCA_SUPPRESSIONS"); !path.empty())
    suppressions_ = report::Suppressions::from_file(path);
}

void Reporter::report(const Sighting& sighting, const std::function<Description()>& describe) {
  std::unique_lock lock(mutex_);
  Tally& tally = tallies_[sighting];
  if (tally.times++ != 0) return;

  const os::CancellationBlock uncancellable;
  const int error = errno;
  const Description description = describe();
  const Ledger& own = Ledger::own();
  report::Finding finding{std::string(sighting.id),         sighting.severity, description.message, description.cure,
                          static_cast<uint32_t>(own.pid()), own.program()};
  for (const Description::Place& place : description.places)
    finding.stacks.push_back(place.ledger->symbolize(place.title, place.stack));
  if (!finding.stacks.empty()) tally.place = report::place_of(finding.stacks.front());
  tally.is_suppressed = suppressions_.covers(finding);
  const bool halts = !tally.is_suppressed && sighting.severity == Severity::kError && std::exchange(halts_, false);
  if (!tally.is_suppressed) {
    journal_.add(sighting.severity == Severity::kError ? JournalKind::kError : JournalKind::kWarning,
                 {finding.id, finding.message, tally.place});
    publish(finding, printed_.emplace_back(report::to_json(finding)));
  }
  lock.unlock();
  if (halts) trap();
  errno = error;
}

void Reporter::publish(const report::Finding& finding, const std::string& json) {
  if (!report_path_.empty() && !report::append_to(report_path_, json + '\n')) {
    os::warn(fmt::format("cannot write to {:?}: {}", report_path_, std::generic_category().message(errno)));
  }
  report::write_to_stderr(report::to_text(finding));
  device::notify(&device::Observer::on_mark, finding.id, finding.message, 0);
}

void Reporter::print_repeats() {
  const std::lock_guard lock(mutex_);
  for (const auto& [sighting, tally] : tallies_) {
    if (tally.times < 2 || tally.is_suppressed) continue;
    report::write_to_stderr(fmt::format("=={}==softhca: {}{}{} happened {} times\n", getpid(), sighting.id,
                                        tally.place.empty() ? "" : " at ", tally.place, tally.times));
  }
}

uint64_t Reporter::count(std::string_view id) {
  if (!id.empty() &&
      std::find(report::kFindingIds.begin(), report::kFindingIds.end(), id) == report::kFindingIds.end()) {
    throw std::invalid_argument("there is no finding " + adapter::in_quotes(id));
  }
  const std::lock_guard lock(mutex_);
  uint64_t times = 0;
  for (const auto& [sighting, tally] : tallies_)
    times += !tally.is_suppressed && (id.empty() || sighting.id == id) ? tally.times : 0;
  return times;
}

std::string Reporter::json_at(size_t index) {
  const std::lock_guard lock(mutex_);
  if (index >= printed_.size())
    throw std::system_error(ENOENT, std::generic_category(), "there are not so many findings");
  return printed_[index];
}

void Reporter::forget() {
  const std::lock_guard lock(mutex_);
  tallies_.clear();
  printed_.clear();
  journal_.add(JournalKind::kExpected);
}

}  // namespace softhca::check
