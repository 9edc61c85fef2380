#include "cli/run.h"

#include <fmt/core.h>
#include <sys/wait.h>

#include <fstream>

#include "adapter/text.h"
#include "cli/exit_status.h"
#include "cli/journal_file.h"
#include "cli/launch.h"
#include "fault/rule.h"

namespace softhca::cli {
namespace {

using EntryKind = report::Entry::Kind;

// A debugger would stay with this process, and not see the program.
bool is_being_debugged() {
  std::ifstream status("/proc/self/status");
  std::string word;
  while (status >> word && word != "TracerPid:") {
  }
  pid_t tracer = 0;
  std::string name;
  status >> tracer;
  std::ifstream(fmt::format("/proc/{}/comm", tracer)) >> name;
  return name.starts_with("gdb") || name.starts_with("lldb");
}

void report_unfired(const std::vector<std::string>& faults, const std::vector<report::Entry>& journal) {
  for (const std::string& given : faults) {
    const std::string text = fault::parse_rule(given).text;
    const auto is_it = [&](const report::Entry& entry) {
      return entry.kind == EntryKind::kFired && entry.fields[0] == text;
    };
    if (std::none_of(journal.begin(), journal.end(), is_it))
      fmt::print(stderr, "softhca: fault {} never fired\n", text);
  }
}

bool has_failing_findings(const std::string& fail_on, const std::vector<report::Entry>& journal) {
  const auto count = [&](EntryKind kind) {
    return std::count_if(journal.begin(), journal.end(), [&](const auto& entry) { return entry.kind == kind; });
  };
  const auto errors = count(EntryKind::kError);
  const auto warnings = count(EntryKind::kWarning);
  if (errors + warnings != 0)
    fmt::print(stderr, "softhca: {} and {}\n", adapter::counted(errors, "error"),
               adapter::counted(warnings, "warning"));
  return fail_on != "never" && errors + (fail_on == "warning" ? warnings : 0) != 0;
}

}  // namespace

int run(const RunOptions& options) {
  if (options.command.empty()) throw std::runtime_error("run needs a program, as in: softhca run -- ibv_devinfo");
  Settings settings = options.settings;
  const std::string fail_on = options.fail_on.value_or("error");
  if (fail_on != "error" && fail_on != "warning" && fail_on != "never")
    throw std::runtime_error(fmt::format("--fail-on must be error, warning or never, not {:?}", fail_on));
  settings.testing.check = settings.testing.check || options.fail_on;
  const TestingOptions& testing = settings.testing;
  set_variables(variables_for(settings));
  Outputs outputs(testing);
  const bool has_last_word = testing.checks() || !testing.faults.empty() || testing.trace;
  if (!has_last_word || is_being_debugged()) return become(options.command);

  int status = 0;
  bool has_findings = false;
  {
    const JournalFile file;
    set_variables({file.variable()});
    status = supervise(options.command);
    const std::vector<report::Entry> journal = file.read();
    outputs.finish();
    report_unfired(testing.faults, journal);
    has_findings = testing.checks() && has_failing_findings(fail_on, journal);
  }
  if (WIFSIGNALED(status)) die_by(WTERMSIG(status));
  return WEXITSTATUS(status) == 0 && has_findings ? kExitFindings : WEXITSTATUS(status);
}

}  // namespace softhca::cli
