#include "cli/testing_options.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/file.h>

#include <filesystem>

#include "adapter/units.h"
#include "cli/settings.h"
#include "fault/settings.h"
#include "os/error.h"
#include "os/file.h"
#include "os/random.h"
#include "os/variable.h"
#include "report/suppressions.h"
#include "trace/timeline.h"

namespace softhca::cli {
namespace {

template <class Parse>
std::string checked_option(const char* flag, const char* variable, const std::optional<std::string>& option,
                           Parse parse) {
  std::string value = option.value_or(os::variable(variable));
  try {
    if (option || !value.empty()) parse(value);
  } catch (const adapter::InputError& error) {
    throw std::runtime_error(fmt::format("{}: {}", option ? flag : variable, error.what()));
  }
  return value;
}

// The program may change its directory.
std::string absolute_path(const char* flag, const std::optional<std::string>& path) {
  if (path && path->empty()) throw std::runtime_error(fmt::format("{} needs a file's name", flag));
  return path ? std::filesystem::absolute(*path).native() : "";
}

std::string seed_for(const TestingOptions& options, const std::vector<fault::Rule>& rules) {
  std::string seed = checked_option("--seed", "SOFTHCA_SEED", options.seed,
                                    [](auto& text) { adapter::parse_integer(text, 0, UINT64_MAX); });
  const bool is_random = std::any_of(
      rules.begin(), rules.end(), [](const fault::Rule& rule) { return rule.rate || rule.jitter != os::Duration{}; });
  if (!seed.empty() || !(options.awkward || is_random)) return seed;
  const auto number = os::random<uint32_t>();
  fmt::print(stderr, "softhca: the seed is {0}; --seed {0} makes the same choices again\n", number);
  return std::to_string(number);
}

os::Fd open_output(const std::optional<std::string>& path, std::string_view opening) {
  if (!path) return {};
  os::Fd file(open(path->c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC | O_NOCTTY, 0666));
  if (!file) os::fail_setup(fmt::format("cannot write to {:?}", *path));
  if (flock(file.get(), LOCK_EX | LOCK_NB) == 0 && ftruncate(file.get(), 0) == 0)
    os::checked(write(file.get(), opening.data(), opening.size()));
  flock(file.get(), LOCK_SH);
  return file;
}

}  // namespace

std::vector<Variable> testing_variables(const TestingOptions& options) {
  std::string faults = os::variable("SOFTHCA_FAULTS");
  for (const std::string& text : options.faults) faults += (faults.empty() ? "" : ";") + fault::parse_rule(text).text;
  const std::vector<fault::Rule> rules = fault::parse_rules(faults);
  if (options.suppressions) report::Suppressions::from_file(*options.suppressions);
  const auto parse_limit = [](const std::string& text) {
    if (adapter::parse_size(text) < 4096) throw adapter::InputError("it must be at least 4K");
  };
  std::vector<Variable> variables{
      {"SOFTHCA_CHECK", options.checks() ? "1" : ""},
      {"SOFTHCA_HALT", options.halt ? "1" : ""},
      {"SOFTHCA_REPORT", absolute_path("--report", options.report)},
      {"SOFTHCA_SUPPRESSIONS", absolute_path("--suppressions", options.suppressions)},
      {"SOFTHCA_FAULTS", faults},
      {"SOFTHCA_AWKWARD", options.awkward ? "1" : ""},
      {"SOFTHCA_TIME_SCALE",
       checked_option("--time-scale", "SOFTHCA_TIME_SCALE", options.time_scale, fault::parse_time_scale)},
      {"SOFTHCA_TRACE", absolute_path("--trace", options.trace)},
      {"SOFTHCA_TRACE_LIMIT", checked_option("--trace-limit", "SOFTHCA_TRACE_LIMIT", options.trace_limit, parse_limit)},
      {"SOFTHCA_PCAP", absolute_path("--pcap", options.pcap)},
      {"SOFTHCA_SEED", seed_for(options, rules)},
  };
  std::erase_if(variables, [](const Variable& variable) { return variable.value.empty(); });
  return variables;
}

Outputs::Outputs(const TestingOptions& options)
    : report_(open_output(options.report, "")),
      trace_(open_output(options.trace, trace::kOpening)),
      pcap_(open_output(options.pcap, "")) {}

void Outputs::finish() {
  // A failed attempt gives up the shared lock, so of two that end together one succeeds.
  if (trace_ && flock(trace_.get(), LOCK_EX | LOCK_NB) == 0)
    std::ignore = write(trace_.get(), trace::kClosing.data(), trace::kClosing.size());
}

}  // namespace softhca::cli
