#include "cli/run.h"

#include <fmt/format.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <stdexcept>
#include <system_error>

#include "cli/exit_status.h"

namespace softhca::cli {

int run(const RunOptions& options) {
  if (options.command.empty()) throw std::runtime_error("run needs a program, as in: softhca run -- ibv_devinfo");
  for (const Variable& variable : variables_for(options.settings)) {
    if (setenv(variable.name.c_str(), variable.value.c_str(), 1) != 0) {
      throw std::system_error(errno, std::generic_category(), variable.name);
    }
  }

  std::vector<char*> argv;
  argv.reserve(options.command.size() + 1);
  for (const std::string& word : options.command) argv.push_back(const_cast<char*>(word.c_str()));
  argv.push_back(nullptr);
  execvp(argv.front(), argv.data());

  const int error = errno;
  fmt::print(stderr, "softhca: cannot run {:?}: {}\n", options.command.front(), std::strerror(error));
  return error == ENOENT ? kExitNotFound : kExitCannotExecute;
}

}  // namespace softhca::cli
