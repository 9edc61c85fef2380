// softhca is a guest in someone else's process. Each test looks at a fresh one.

#include <fcntl.h>
#include <sys/resource.h>
#include <sys/wait.h>

#include <array>
#include <csignal>
#include <filesystem>

#include "invariants/tools.h"
#include "support/process.h"
#include "support/transfer.h"
#include "support/wait.h"

namespace softhca::test {
namespace {

class Guest : public testing::Test {
 protected:
  // Has the peer use most of the library: traffic both ways, an event in each direction, a retry and an error.
  void exercise() {
    peer_.open();
    Endpoint local;
    connect(local.qp, peer_);
    const auto arm = [](Endpoint& end) { must(ibv_req_notify_cq(end.recv_cq.get(), 0), "ibv_req_notify_cq"); };
    arm(local);
    peer_.run(arm);
    expect_traffic(local, peer_);
    peer_.run([](Endpoint& end) {
      end.qp.post({});
      EXPECT_TRUE(stays_empty(end.send_cq.get()));
      end.qp.post({IBV_WR_RDMA_WRITE, {end.memory.sge(0, 8)}, {}, 1});
    });
    local.receive({});
    peer_.run([](Endpoint& end) {
      EXPECT_TRUE(completes(end.send_cq.get(), 0));
      EXPECT_TRUE(completes(end.send_cq.get(), 1, IBV_WC_REM_ACCESS_ERR));
    });
  }

  Output output_;
  Peer peer_{{.output = output_.descriptor()}};
};

// In the peer.
std::set<int> descriptors_at_start;

TEST_F(Guest, DescriptorsCloseOnExec) {
  peer_.run([] { descriptors_at_start = open_descriptors(); });
  exercise();
  peer_.run([] {
    EXPECT_GT(open_descriptors().size(), descriptors_at_start.size());
    for (const int descriptor : open_descriptors()) {
      EXPECT_TRUE(descriptors_at_start.contains(descriptor) || (fcntl(descriptor, F_GETFD) & FD_CLOEXEC) != 0)
          << descriptor;
    }
  });
}

TEST_F(Guest, NothingIsLeftAfterTheLastClose) {
  peer_.run([] {
    descriptors_at_start = open_descriptors();
    EXPECT_EQ(thread_count(), 1U) << "a program that has not used verbs";
    EXPECT_FALSE(has_mapping("memfd:softhca"));
  });
  exercise();
  peer_.run([] {
    EXPECT_TRUE(has_mapping("memfd:softhca"));
    peer_endpoint().reset();
    EXPECT_TRUE(eventually([] { return thread_count() == 1; }));
    EXPECT_EQ(open_descriptors(), descriptors_at_start);
    EXPECT_FALSE(has_mapping("memfd:softhca"));
  });
}

// As a daemon does. One file of its own then has every number that softhca may have had.
constexpr int kFirstTaken = kControlDescriptor + 1;
constexpr int kLastTaken = 40;

void close_all_and_take_their_numbers() {
  must(close_range(kFirstTaken, ~0U, 0), "close_range");
  ASSERT_EQ(memfd_create("own", MFD_CLOEXEC), kFirstTaken);
  for (int number = kFirstTaken + 1; number <= kLastTaken; ++number) ASSERT_EQ(dup(kFirstTaken), number);
}

bool own_file_is_untouched() {
  for (int number = kFirstTaken; number <= kLastTaken; ++number) {
    if (lseek(number, 0, SEEK_END) != 0) return false;
  }
  return true;
}

TEST_F(Guest, EveryDescriptorMayBeClosedWhileNoDeviceIsOpen) {
  for (int use = 0; use < 2; ++use) {
    peer_.run([] { close_all_and_take_their_numbers(); });
    exercise();
    EXPECT_TRUE(peer_.run([] {
      peer_endpoint().reset();
      return own_file_is_untouched();
    }));
  }
}

TEST_F(Guest, TheDeviceCanBeClosedAfterEveryDescriptor) {
  peer_.open();
  peer_.run([] {
    // A thread that is asleep does not notice that its descriptors have gone.
    for (const auto& task : std::filesystem::directory_iterator("/proc/self/task")) {
      const int thread = std::stoi(task.path().filename());
      EXPECT_TRUE(thread == gettid() || eventually([&] { return is_asleep(thread); }));
    }
    must(close_range(kFirstTaken, ~0U, 0), "close_range");
    peer_endpoint().reset();
    EXPECT_TRUE(eventually([] { return thread_count() == 1; }));
  });
  exercise();
}

TEST_F(Guest, FilesThatAreOpenedAfterEveryDescriptorWasClosedAreLeftAlone) {
  peer_.open();
  Endpoint local;
  connect(local.qp, peer_);
  const Remote remote = peer_.run([](Endpoint& end) {
    close_all_and_take_their_numbers();
    // Adoption would write these pages to a file. Whether the registration succeeds does not matter.
    alignas(4096) static std::array<char, 4 << 12> pages{1};
    const Owned<ibv_mr> region(ibv_reg_mr(end.pd.get(), pages.data(), pages.size(), kAllAccess));
    return end.memory.remote();
  });
  // This is to raise an event there.
  EXPECT_EQ(local.qp.execute({IBV_WR_RDMA_WRITE, {local.memory.sge(0, 8)}, remote + (size_t{1} << 40)}),
            IBV_WC_REM_ACCESS_ERR);
  EXPECT_TRUE(peer_.run([](Endpoint& end) {
    ibv_qp_attr attributes{};
    ibv_qp_init_attr creation{};
    return ibv_query_qp(end.qp.get(), &attributes, IBV_QP_STATE, &creation) == 0 &&
           attributes.qp_state == IBV_QPS_ERR && own_file_is_untouched();
  }));
}

// The child's stores must not reach us.
void expect_own_memory(std::span<uint8_t> bytes, uint64_t seed) {
  const pid_t child = fork();
  if (child == 0) {
    const bool is_whole = matches(bytes, seed);
    fill(bytes, seed + 1);
    _exit(is_whole ? 0 : 1);
  }
  int status = -1;
  if (!eventually([&] { return waitpid(child, &status, WNOHANG) == child; })) kill(child, SIGKILL);
  EXPECT_EQ(status, 0);
  EXPECT_TRUE(matches(bytes, seed));
}

TEST_F(Guest, RegisteredMemoryStaysTheProgramsOwnAfterEveryDescriptorWasClosed) {
  peer_.open();
  peer_.run([](Endpoint& end) {
    const Pages pages(64 * kKiB);
    fill(pages.bytes(), 1);
    Owned<ibv_mr> region = register_memory(end.pd.get(), pages.bytes());
    close_all_and_take_their_numbers();
    expect_own_memory(pages.bytes(), 1);
    region.reset();
    expect_own_memory(pages.bytes(), 1);
    EXPECT_TRUE(own_file_is_untouched());
  });
}

TEST_F(Guest, ANewRingIsEmptyAfterEveryDescriptorWasClosed) {
  peer_.open();
  peer_.run([](Endpoint& end) {
    // The segment cannot grow afterwards.
    EXPECT_TRUE(create_cq(end.context.get(), 4095));
    close_all_and_take_their_numbers();
    end.qp.connect(end.qp.address());
    // The rings take each other's places.
    for (uint64_t id = 0; id < 6; ++id) {
      must(ibv_resize_cq(end.send_cq.get(), id % 2 == 0 ? 511 : 255), "ibv_resize_cq");
      ibv_wc completion{};
      ASSERT_EQ(ibv_poll_cq(end.send_cq.get(), 1, &completion), 0);
      end.qp.post({IBV_WR_RDMA_WRITE, {end.memory.sge(0, 8)}, end.memory.remote() + 8, id});
      ASSERT_EQ(next_completion(end.send_cq.get()).wr_id, id);
    }
  });
}

TEST_F(Guest, AForkedChildMayCloseEveryDescriptor) {
  Endpoint local;
  peer_.open();
  connect(local.qp, peer_);
  expect_traffic(local, peer_);
  peer_.run([] {
    const pid_t child = fork();
    if (child == 0) {
      close_all_and_take_their_numbers();
      EXPECT_TRUE(Endpoint().memory.untouched());
      _exit(own_file_is_untouched() ? 0 : 1);
    }
    int status = -1;
    if (!eventually([&] { return waitpid(child, &status, WNOHANG) == child; })) kill(child, SIGKILL);
    EXPECT_EQ(status, 0);
  });
  expect_traffic(local, peer_);
}

TEST_F(Guest, SignalHandlersAndMaskAreUntouched) {
  const auto signal_state = [] {
    std::array<uintptr_t, NSIG> handlers{};
    sigset_t blocked;
    pthread_sigmask(SIG_BLOCK, nullptr, &blocked);
    for (int number = 1; number < NSIG; ++number) {
      struct sigaction action {};
      sigaction(number, nullptr, &action);
      handlers[number] = reinterpret_cast<uintptr_t>(action.sa_handler) + sigismember(&blocked, number);
    }
    return handlers;
  };
  const auto before = peer_.run(signal_state);
  exercise();
  EXPECT_EQ(peer_.run(signal_state), before);
}

// If softhca's thread accepted the signal, it would end the process.
TEST_F(Guest, ASignalThatTheProgramBlocksStaysPending) {
  exercise();
  peer_.run([] {
    sigset_t signals;
    sigemptyset(&signals);
    sigaddset(&signals, SIGTERM);
    pthread_sigmask(SIG_BLOCK, &signals, nullptr);
    kill(getpid(), SIGTERM);
    const timespec now{};
    EXPECT_EQ(sigtimedwait(&signals, nullptr, &now), SIGTERM);
  });
}

TEST_F(Guest, NothingIsPrinted) {
  exercise();
  peer_.run([] { peer_endpoint().reset(); });
  EXPECT_EQ(output_.text(), "");
}

TEST_F(Guest, WakingADeadPeerRaisesNoSigpipe) {
  Pair pair({.type = IBV_QPT_UD});
  const auto arm = [](Endpoint& end) { must(ibv_req_notify_cq(end.recv_cq.get(), 0), "ibv_req_notify_cq"); };
  pair.peer.run(arm);
  expect_outbound(pair.local, pair.peer, {IBV_WR_SEND, 8});
  pair.peer.run(arm);
  pair.peer.run([](Endpoint& end) { end.receive({}); });
  pair.peer.kill();
  EXPECT_EQ(pair.local.qp.execute({}), IBV_WC_SUCCESS);
}

TEST_F(Guest, RunningOutOfDescriptorsIsAnErrorThatPasses) {
  peer_.run([] {
    descriptors_at_start = open_descriptors();
    rlimit limit{};
    must(getrlimit(RLIMIT_NOFILE, &limit), "getrlimit");
    const auto opens_with = [&](rlim_t descriptors) {
      const rlimit lowered{descriptors, limit.rlim_max};
      must(setrlimit(RLIMIT_NOFILE, &lowered), "setrlimit");
      ibv_device** devices = ibv_get_device_list(nullptr);
      ibv_context* context = devices != nullptr && *devices != nullptr ? ibv_open_device(*devices) : nullptr;
      if (devices != nullptr) ibv_free_device_list(devices);
      must(setrlimit(RLIMIT_NOFILE, &limit), "setrlimit");
      return Owned<ibv_context>(context) != nullptr;
    };
    rlim_t allowed = kControlDescriptor + 1;
    for (; !opens_with(allowed); ++allowed) {
      ASSERT_EQ(open_descriptors(), descriptors_at_start) << "with a limit of " << allowed;
      ASSERT_LT(allowed, 64U);
    }
    EXPECT_GT(allowed, rlim_t{kControlDescriptor + 1});
  });
  exercise();
}

}  // namespace
}  // namespace softhca::test
