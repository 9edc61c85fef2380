// The awkward moments at which objects, threads and processes end.

#include <sched.h>
#include <sys/wait.h>

#include <filesystem>

#include "invariants/tools.h"
#include "support/blocked_call.h"

namespace softhca::test {
namespace {

// On one core, the thread that a completion wakes runs before the post that caused it has returned.
TEST(Ending, AQueuePairMayBeDestroyedOnItsLastCompletion) {
  Peer(Shape{.type = IBV_QPT_UC}).run([](Endpoint& end) {
    cpu_set_t one{};
    CPU_SET(sched_getcpu(), &one);
    must(sched_setaffinity(0, sizeof one, &one), "sched_setaffinity");
    for (uint64_t trial = 0; trial < 50; ++trial) {
      std::optional<QueuePair> qp(std::in_place, end.pd.get(), end.qp_init_attr());
      qp->connect(end.qp.address());
      must(ibv_req_notify_cq(end.send_cq.get(), 0), "ibv_req_notify_cq");
      ibv_qp* const raw = qp->get();
      const BlockedCall destroyer([&] {
        EXPECT_TRUE(completes(next_cq_event(end.channel.get()), trial));
        qp.reset();
      });
      ibv_send_wr request{.wr_id = trial, .opcode = IBV_WR_SEND, .send_flags = IBV_SEND_SIGNALED};
      ibv_send_wr* bad = nullptr;
      ASSERT_EQ(ibv_post_send(raw, &request, &bad), 0);
    }
  });
}

TEST(Ending, AReplyOutlivesTheResponder) {
  Peer requester(Shape{});
  std::optional<Peer> responder(std::in_place, Shape{});
  requester.connect(responder->address());
  responder->connect(requester.address());
  const Remote remote = responder->run([](Endpoint& end) {
    end.receive({});
    return end.memory.remote();
  });
  responder->suspend();
  requester.run([=](Endpoint& end) {
    end.qp.post({IBV_WR_RDMA_WRITE_WITH_IMM, {end.memory.sge(0, 4096)}, remote, 7});
  });
  requester.suspend();
  responder->resume();
  responder->run([](Endpoint& end) {
    EXPECT_TRUE(completes(end.recv_cq.get(), 0));
    peer_endpoint().reset();
  });
  responder.reset();
  requester.resume();
  requester.run([](Endpoint& end) { EXPECT_TRUE(completes(end.send_cq.get(), 7)); });
}

int status_of(const char* program) {
  const pid_t child = fork();
  if (child == 0) {
    execl(program, program, nullptr);
    _exit(1);
  }
  int status = -1;
  if (!eventually([&] { return waitpid(child, &status, WNOHANG) == child; })) kill(child, SIGKILL);
  return status;
}

TEST(Ending, TheLastThreadOfTheProgramEndsTheProcess) { EXPECT_EQ(status_of(PTHREAD_EXIT_PROGRAM), 0); }

TEST(Ending, TheLibrariesMayBeUnloadedWithARequestUnderWay) { EXPECT_EQ(status_of(UNLOADING_PROGRAM), 0); }

TEST(Ending, TimersAndClosingDoNotNeedTheFabricDirectory) {
  const std::string root = testing::TempDir() + "softhca-removed-" + std::to_string(getpid());
  Peer peer(Shape{}, {{"SOFTHCA_RUNTIME_DIR=" + root}});
  EXPECT_GT(std::filesystem::remove_all(root), 2U);
  peer.run([](Endpoint& end) {
    end.qp.connect(end.add_qp().address(), kImpatient);
    must(ibv_req_notify_cq(end.send_cq.get(), 0), "ibv_req_notify_cq");
    end.qp.post({});
    EXPECT_TRUE(completes(next_cq_event(end.channel.get()), 0, IBV_WC_RETRY_EXC_ERR));
    peer_endpoint().reset();
    EXPECT_TRUE(eventually([] { return thread_count() == 1; }));
  });
}

// Its segment, its pipe for wake-ups, and any file of adopted pages.
size_t descriptors_of_a_peer() { return intended_tier() == 1 ? 3 : 2; }

TEST(Ending, ADeadPeersMemoryIsLetGo) {
  Pair pair({}, kImpatient);
  const size_t connected = open_descriptors().size();
  pair.peer.kill();
  EXPECT_EQ(pair.local.qp.execute({}), IBV_WC_RETRY_EXC_ERR);
  EXPECT_EQ(open_descriptors().size(), connected - descriptors_of_a_peer());
}

TEST(Ending, ADeadPeersMemoryIsLetGoWithoutARequestToIt) {
  Peer peer(Shape{});
  Endpoint local;
  const Address there = peer.run([](Endpoint& end) { return end.qp.address(); });
  const size_t alone = open_descriptors().size();
  {
    QueuePair qp(local.pd.get(), local.qp_init_attr());
    qp.connect(there, kImpatient);
    // The peer's QP is not connected, but it has been reached.
    EXPECT_EQ(qp.execute({}), IBV_WC_RETRY_EXC_ERR);
  }
  EXPECT_EQ(open_descriptors().size(), alone + descriptors_of_a_peer());
  peer.kill();
  EXPECT_TRUE(eventually([&] { return open_descriptors().size() == alone; }));
}

// The waiting poster holds the queue, which the thread that it waits for wants too.
TEST(FullQueue, APollerMayPostWhileAnotherThreadWaitsForIt) {
  Peer(Shape{.type = IBV_QPT_UC, .depth = 2}).run([](Endpoint& end) {
    ibv_cq_init_attr_ex size{.cqe = 16};
    ibv_cq_ex* const extended = ibv_create_cq_ex(end.context.get(), &size);
    const Owned<ibv_cq> cq = own(ibv_cq_ex_to_cq(extended), "ibv_create_cq_ex");
    ibv_qp_init_attr init = end.qp_init_attr();
    init.send_cq = cq.get();
    QueuePair qp(end.pd.get(), init);
    qp.connect(end.qp.address());
    qp.post({});
    ibv_poll_cq_attr none{};
    ASSERT_EQ(ibv_start_poll(extended, &none), 0);
    qp.post({});
    qp.post({});
    const BlockedCall other([&] { EXPECT_EQ(qp.try_post({}), ENOMEM); });
    EXPECT_EQ(qp.try_post({}), ENOMEM);
    ibv_end_poll(extended);
  });
}

}  // namespace
}  // namespace softhca::test
