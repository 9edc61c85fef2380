// Random programs of verbs, compared with the model.

#include <iostream>
#include <thread>

#include "soak/program.h"

namespace softhca::test {
namespace {

// A seed is one program, whichever thread runs it.
Tally run_programs(ibv_context* context, uint64_t first, uint64_t count, const std::string& command) {
  Tally tally;
  std::optional<Stage> stage;
  std::optional<Program> program;
  uint64_t seed = first;
  try {
    stage.emplace(context);
    for (; seed < first + count && !testing::Test::HasFailure(); ++seed) {
      program.emplace(*stage, seed, tally).run();
      stage->close();
    }
  } catch (const std::exception& error) {
    ADD_FAILURE() << "the program of seed " << seed << " ended with these calls:\n"
                  << (program ? program->latest_calls() : "") << error.what()
                  << "\nTo repeat it alone: " << command_to_repeat("programs", seed, 1)
                  << "\nTo repeat the whole run: " << command;
  }
  return tally;
}

void report(const Tally& tally) {
  std::string line;
  for (const auto& [what, count] : tally) line += (line.empty() ? "" : ", ") + std::to_string(count) + " " + what;
  std::cout << line << '\n';
  EXPECT_TRUE(tally.contains(ibv_wc_status_str(IBV_WC_SUCCESS)));
}

TEST(Programs, AgreeWithTheModel) {
  const uint64_t rounds = setting("SOFTHCA_TEST_ROUNDS", 8);
  report(run_programs(open_device().get(), first_seed(), rounds, command_to_repeat("programs", first_seed(), rounds)));
}

// They share a context, and so its tables, its progress thread and the locks of both.
TEST(ThreadsOfPrograms, AgreeWithTheModel) {
  constexpr uint64_t kThreads = 3;
  const uint64_t rounds = setting("SOFTHCA_TEST_ROUNDS", 1);
  const Owned<ibv_context> context = open_device();
  std::array<Tally, kThreads> tallies;
  {
    std::array<std::jthread, kThreads> threads;
    for (uint64_t i = 0; i < kThreads; ++i) {
      threads[i] = std::jthread([&, i] {
        tallies[i] = run_programs(context.get(), first_seed() + i * rounds, rounds,
                                  command_to_repeat("threads", first_seed(), rounds));
      });
    }
  }
  Tally sum;
  for (const Tally& tally : tallies) {
    for (const auto& [what, count] : tally) sum[what] += count;
  }
  report(sum);
}

}  // namespace
}  // namespace softhca::test
