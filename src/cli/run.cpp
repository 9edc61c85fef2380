#include "cli/run.h"

#include <fmt/format.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <stdexcept>
#include <system_error>

#include "cli/exit_status.h"
#include "cli/program.h"

namespace softhca::cli {
namespace {

void warn_unless_served(const std::filesystem::path& program) {
  const Verdict verdict = judge(program);
  if (verdict.kind == Verdict::Kind::kNotServed) {
    fmt::print(stderr, "softhca: warning: the program will not see the adapter: {}\n", verdict.reason);
  } else if (verdict.kind == Verdict::Kind::kDoubtful) {
    fmt::print(stderr, "softhca: warning: {}\n", verdict.reason);
  }
}

// Returns the error. Not execvp, which hands a binary that the kernel refuses to /bin/sh as if it were a script.
int execute(const std::filesystem::path& program, std::vector<std::string> words) {
  const auto exec = [&words](const char* file) {
    std::vector<char*> argv;
    argv.reserve(words.size() + 1);
    for (std::string& word : words) argv.push_back(word.data());
    argv.push_back(nullptr);
    execv(file, argv.data());
    return errno;
  };
  const int error = exec(program.c_str());
  if (error != ENOEXEC || !is_text(program)) return error;
  words.front() = program;
  words.insert(words.begin(), "sh");
  return exec("/bin/sh");
}

}  // namespace

int run(const RunOptions& options) {
  if (options.command.empty()) throw std::runtime_error("run needs a program, as in: softhca run -- ibv_devinfo");
  for (const Variable& variable : variables_for(options.settings)) {
    if (setenv(variable.name.c_str(), variable.value.c_str(), 1) != 0) {
      throw std::system_error(errno, std::generic_category(), variable.name);
    }
  }

  const std::string& name = options.command.front();
  const auto program = find_program(name);
  if (!program) {
    fmt::print(stderr, "softhca: cannot run {:?}: not found in PATH\n", name);
    return kExitNotFound;
  }
  warn_unless_served(*program);
  const int error = execute(*program, options.command);
  const bool lacks_interpreter = error == ENOENT && access(program->c_str(), F_OK) == 0;
  fmt::print(stderr, "softhca: cannot run {:?}: {}\n", name,
             lacks_interpreter ? "the interpreter that it names does not exist" : std::strerror(error));
  return error == ENOENT ? kExitNotFound : kExitCannotExecute;
}

}  // namespace softhca::cli
