// The command line. CLI11 is slow to compile, so only this file includes it: a subcommand is an options struct and a
// function in a file of its own, and an `add_` function here that binds the two.
#include <fmt/format.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <memory>
#include <span>
#include <string_view>
#include <system_error>

#include "cli/doctor.h"
#include "cli/env.h"
#include "cli/exit_status.h"
#include "cli/run.h"

namespace softhca::cli {
namespace {

// Makes `command` call `action`, and returns the options for its flags to fill in.
template <class Options>
Options& bind(CLI::App& command, int (*action)(const Options&), int& status) {
  auto options = std::make_shared<Options>();
  command.callback([options, action, &status] { status = action(*options); });
  return *options;
}

void add_settings(CLI::App& command, Settings& settings) {
  command.add_option("--fabric", settings.fabric, "Programs on the same fabric reach each other")->type_name("NAME");
  command.add_option("--node", settings.node, "The simulated host, which has adapters and addresses of its own")
      ->type_name("NAME");
  command.add_option("--adopt", settings.adopt, "When registered pages may be remapped for direct access by peers")
      ->type_name("auto|always|never");
}

// The program's words are the ones that CLI11 left over, if `--` was not put before them, and then `tail`.
std::vector<std::string> program_words(std::vector<std::string> words, std::span<char*> tail) {
  if (!words.empty() && words.front().starts_with('-')) throw CLI::ExtrasError({words.front()});
  if (words.empty() && !tail.empty()) tail = tail.subspan(1);
  words.insert(words.end(), tail.begin(), tail.end());
  return words;
}

void add_run(CLI::App& app, std::span<char*> tail, int& status) {
  CLI::App& command = *app.add_subcommand("run", "Run a program with the software adapter");
  command.footer(R"(The program and its arguments come last: softhca run [OPTIONS] -- PROGRAM [ARGUMENT...]

Examples:
  softhca run -- ibv_devinfo -v
  softhca run --node a -- ib_send_lat
  softhca run --node b -- ib_send_lat localhost
  softhca run --fabric job7 -- ctest
  softhca run -- gdb --args ./server --port 7000)");
  command.prefix_command();
  RunOptions& options = bind(command, run, status);
  add_settings(command, options.settings);
  command.parse_complete_callback(
      [&command, &options, tail] { options.command = program_words(command.remaining(), tail); });
}

void add_env(CLI::App& app, int& status) {
  CLI::App& command = *app.add_subcommand("env", "Print shell exports that do what `run` does");
  command.footer(R"sh(Example:
  eval "$(softhca env --fabric job7)")sh");
  add_settings(command, bind(command, env, status).settings);
}

void add_doctor(CLI::App& app, int& status) {
  CLI::App& command = *app.add_subcommand("doctor", "Say what works on this machine, and why the rest does not");
  command.footer(R"(The status is 1 if programs cannot reach each other here, or if PROGRAM cannot be served.

Examples:
  softhca doctor
  softhca doctor ./server)");
  DoctorOptions& options = bind(command, doctor, status);
  command.add_option("PROGRAM", options.program, "Also say whether this program can be served")->type_name("");
}

int dispatch(std::span<char*> words) {
  // What follows `run ... --` is the program's, and CLI11 would read meaning into some of it.
  const bool runs = words.size() > 1 && std::string_view(words[1]) == "run";
  const auto dashes = runs ? std::find(words.begin(), words.end(), std::string_view("--")) : words.end();

  CLI::App app("softhca: a software RDMA adapter for unmodified libibverbs programs", "softhca");
  app.set_version_flag("--version", "softhca " SOFTHCA_VERSION);
  app.require_subcommand(0, 1);
  int status = 0;
  add_run(app, {dashes, words.end()}, status);
  add_env(app, status);
  add_doctor(app, status);
  app.footer(R"(Examples:
  softhca run -- ib_write_bw              a server, in one terminal
  softhca run -- ib_write_bw localhost    its client, in another
  softhca doctor ./server                 what works here, and whether ./server can be served
  softhca run --help                      the options of a subcommand)");

  try {
    app.parse(static_cast<int>(dashes - words.begin()), words.data());
  } catch (const CLI::Success& request) {
    return app.exit(request);
  } catch (const CLI::ParseError& error) {
    throw std::runtime_error(fmt::format("{} (see --help)", error.what()));
  }
  if (app.get_subcommands().empty()) {
    fmt::print(stderr, "{}", app.help());
    return kExitRefused;
  }
  return status;
}

}  // namespace
}  // namespace softhca::cli

int main(int argc, char** argv) {
  try {
    const int status = softhca::cli::dispatch({argv, argv + argc});
    if (std::fflush(stdout) != 0) throw std::system_error(errno, std::generic_category(), "cannot write the output");
    return status;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "softhca: %s\n", error.what());
    return softhca::cli::kExitRefused;
  }
}
