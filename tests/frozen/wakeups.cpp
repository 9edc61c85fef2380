// Connected processes still wake each other once the runtime directory, or /proc too, is out of their reach.

#include <sys/prctl.h>

#include <filesystem>

#include "support/peer.h"
#include "support/wait.h"

namespace softhca::test {
namespace {

namespace fs = std::filesystem;

class RuntimeDirectory {
 public:
  RuntimeDirectory() {
    if (mkdtemp(path_.data()) == nullptr) fail(errno, "mkdtemp");
  }
  RuntimeDirectory(const RuntimeDirectory&) = delete;
  RuntimeDirectory& operator=(const RuntimeDirectory&) = delete;
  ~RuntimeDirectory() {
    std::error_code gone;
    fs::remove_all(path_, gone);
  }

  const std::string& path() const { return path_; }

 private:
  std::string path_ = "/tmp/softhca-wakeups-XXXXXX";
};

// A target's thread also looks around once a second by itself, so only many wake-ups in a row show a lost one.
constexpr int kWakeups = 100;

void sleep_for_each_message(Endpoint& end) {
  const auto deadline = Clock::now() + kDeadline;
  for (int i = 0; i < kWakeups && Clock::now() < deadline; ++i) {
    must(ibv_req_notify_cq(end.recv_cq.get(), 0), "ibv_req_notify_cq");
    end.receive({end.memory.sge(kPage, kKiB)}, i);
    ASSERT_TRUE(completes(next_cq_event(end.channel.get()), i));
  }
  EXPECT_LT(Clock::now(), deadline);
}

class Wakeups : public testing::Test {
 protected:
  Wakeups() {
    const Path prompt{.min_rnr_timer = 1};
    sender_.connect(sleeper_.address(), prompt);
    sleeper_.connect(sender_.address(), prompt);
  }

  void expect_wakeups() {
    const auto sleeping = sleeper_.start([](Endpoint& end) { sleep_for_each_message(end); });
    sender_.run([](Endpoint& end) {
      for (int i = 0; i < kWakeups; ++i) ASSERT_EQ(end.qp.execute({.sges = {end.memory.sge(0, 8)}}), IBV_WC_SUCCESS);
    });
    sleeping.get();

    // Unless its pages are adopted, these need the thread of a target that makes no call.
    sleeper_.run([](Endpoint& end) { end.memory.word(0) = 0; });
    sender_.run([remote = sleeper_.memory()](Endpoint& end) {
      const auto deadline = Clock::now() + kDeadline;
      const Request add{IBV_WR_ATOMIC_FETCH_AND_ADD, {end.memory.sge(0, 8)}, remote, 0, IBV_SEND_SIGNALED, 0, 1};
      for (int i = 0; i < kWakeups && Clock::now() < deadline; ++i) ASSERT_EQ(end.qp.execute(add), IBV_WC_SUCCESS);
      EXPECT_EQ(end.qp.execute({IBV_WR_RDMA_WRITE, {end.memory.put({8, 5000, 1})}, remote + 8}), IBV_WC_SUCCESS);
    });
    sleeper_.run([](Endpoint& end) {
      EXPECT_EQ(end.memory.word(0), uint64_t{kWakeups});
      EXPECT_TRUE(matches(end.memory.bytes().subspan(8, 5000), 1));
    });
  }

  void set_dumpable(long is_dumpable) {
    for (Peer* peer : {&sender_, &sleeper_}) peer->run([=] { must(prctl(PR_SET_DUMPABLE, is_dumpable), "prctl"); });
  }

  RuntimeDirectory directory_;
  Launch launch_{.environment = {"SOFTHCA_RUNTIME_DIR=" + directory_.path() + "/run"}};
  Peer sender_{Shape{}, launch_};
  Peer sleeper_{Shape{}, launch_};
};

TEST_F(Wakeups, SurviveACleanedRuntimeDirectory) {
  ASSERT_GT(fs::remove_all(directory_.path()), 3U);
  expect_wakeups();
}

// What a change of uid does, and an unprivileged test can do too: it closes the directory, /proc and process_vm.
TEST_F(Wakeups, SurviveTheLossOfAllAccess) {
  fs::permissions(directory_.path(), fs::perms::none);
  set_dumpable(0);
  expect_wakeups();
  // LeakSanitizer traces its own process.
  set_dumpable(1);
  fs::permissions(directory_.path(), fs::perms::owner_all);
}

}  // namespace
}  // namespace softhca::test
