// The target need not run, and nothing on the data path waits for a process that is stopped.

#include "invariants/shared_receiver.h"
#include "support/process.h"
#include "support/transfer.h"
#include "support/wait.h"

namespace softhca::test {
namespace {

// `at_once` says whether the request must complete before the target runs again, or must wait for it.
void post_to_stopped(Pair& pair, const Request& request, bool at_once) {
  ibv_cq* cq = pair.local.send_cq.get();
  pair.peer.suspend();
  pair.local.qp.post(request);
  EXPECT_TRUE(at_once ? completes(cq, 0) : stays_empty(cq));
  pair.peer.resume();
  if (!at_once) {
    EXPECT_TRUE(completes(cq, 0));
  }
}

class StoppedTarget : public testing::Test {
 protected:
  static constexpr size_t kLength = 2 * kMiB + 5;

  Pair pair_{{.memory = kLength}};
  Endpoint& local_ = pair_.local;
};

TEST_F(StoppedTarget, IsWritten) {
  post_to_stopped(pair_, {IBV_WR_RDMA_WRITE, {local_.memory.put({0, kLength, 1})}, pair_.remote}, intended_tier() < 3);
  pair_.peer.run([](Endpoint& end) { EXPECT_TRUE(end.memory.holds({{0, kLength, 1}})); });
}

TEST_F(StoppedTarget, IsRead) {
  pair_.peer.run([](Endpoint& end) { end.memory.put({0, kLength, 1}); });
  post_to_stopped(pair_, {IBV_WR_RDMA_READ, {local_.memory.sge(0, kLength)}, pair_.remote}, intended_tier() < 3);
  EXPECT_TRUE(local_.memory.holds({{0, kLength, 1}}));
}

TEST_F(StoppedTarget, ReceivesAndIsNotified) {
  pair_.peer.run([](Endpoint& end) {
    end.receive({end.memory.sge(0, 5000)});
    must(ibv_req_notify_cq(end.recv_cq.get(), 0), "ibv_req_notify_cq");
  });
  post_to_stopped(pair_, {.sges = {local_.memory.put({0, 5000, 1})}}, intended_tier() < 3);
  pair_.peer.run([](Endpoint& end) {
    EXPECT_TRUE(completes(next_cq_event(end.channel.get()), 0));
    EXPECT_TRUE(end.memory.holds({{0, 5000, 1}}));
  });
}

TEST_F(StoppedTarget, TakesAtomicsOnAdoptedPagesOnly) {
  pair_.peer.run([](Endpoint& end) { end.memory.word(0) = 5; });
  post_to_stopped(pair_,
                  {.opcode = IBV_WR_ATOMIC_FETCH_AND_ADD,
                   .sges = {local_.memory.sge(0, 8)},
                   .remote = pair_.remote,
                   .compare_add = 2},
                  intended_tier() == 1);
  EXPECT_EQ(local_.memory.word(0), 5U);
  EXPECT_EQ(pair_.peer.run([](Endpoint& end) { return end.memory.word(0); }), 7U);
}

TEST_F(StoppedTarget, DoesNotHoldUpTheRequestersTeardown) {
  pair_.peer.suspend();
  local_.qp.post({IBV_WR_RDMA_READ, {local_.memory.sge(0, kLength)}, pair_.remote});
  local_.qp = QueuePair(local_.pd.get(), local_.qp_init_attr());
  local_.memory.deregister();
  fill(local_.memory.bytes(), 1);
  pair_.peer.resume();
  pair_.peer.run([] { peer_endpoint().reset(); });
  EXPECT_TRUE(local_.memory.holds({{0, kLength, 1}}));
}

TEST(BusyTarget, IsServedWhileItComputes) {
  Pair pair;
  pair.peer.run([](Endpoint& end) { end.memory.word(0) = 0; });
  const auto spinning = pair.peer.start([](Endpoint& end) {
    const auto deadline = Clock::now() + kDeadline;
    while (__atomic_load_n(&end.memory.word(0), __ATOMIC_ACQUIRE) == 0) ASSERT_LT(Clock::now(), deadline);
    EXPECT_TRUE(matches(end.memory.bytes().subspan(8, 9000), 1));
  });
  const Endpoint& local = pair.local;
  EXPECT_EQ(local.qp.execute({IBV_WR_RDMA_WRITE, {local.memory.put({0, 9000, 1})}, pair.remote + 8}), IBV_WC_SUCCESS);
  EXPECT_EQ(local.qp.execute({.opcode = IBV_WR_ATOMIC_FETCH_AND_ADD,
                              .sges = {local.memory.sge(0, 8)},
                              .remote = pair.remote,
                              .compare_add = 1}),
            IBV_WC_SUCCESS);
  spinning.get();
}

class StoppedSender : public testing::TestWithParam<ibv_qp_type> {};

TEST_P(StoppedSender, HoldsUpNeitherTheReceiverNorAnotherSender) {
  std::mt19937 random(1);
  SharedReceiver receiver(GetParam());
  Peer live;
  Peer stopping;
  const auto live_flood = receiver.start_sender(live, 500);
  const auto stopping_flood = receiver.start_sender(stopping, 1000);
  for (int round = 0; round < 15; ++round) {
    receiver.take_from(1000, 1 + random() % 50);
    stopping.suspend();
    receiver.take_from(500, 300);  // Enough to lap the CQ.
    stopping.resume();
  }
  receiver.expect_every_buffer_back();
  EXPECT_EQ(live_flood.stop(), IBV_WC_SUCCESS);
  EXPECT_EQ(stopping_flood.stop(), IBV_WC_SUCCESS);
}

INSTANTIATE_TEST_SUITE_P(, StoppedSender, testing::Values(IBV_QPT_RC, IBV_QPT_UD),
                         [](const auto& type) { return name_of(type.param); });

// Returns whether the writer was caught in the middle of a copy.
bool deregister_under_a_stopped_writer(std::mt19937& random) {
  constexpr Shape kShape{.memory = kMiB};
  const Output output;
  Peer owner(kShape, {.output = output.descriptor()});
  Peer writer(kShape);
  owner.connect(writer.address());
  writer.connect(owner.address());
  const auto writes = writer.start([remote = owner.memory()](Endpoint& end) {
    return flood(end, {IBV_WR_RDMA_WRITE, {end.memory.put({0, kMiB, 1})}, remote});
  });
  owner.run([](Endpoint& end) {
    EXPECT_TRUE(eventually([&] { return static_cast<bool>(end.memory.holds({{0, kMiB, 1}})); }));
  });
  dither(random);
  writer.suspend();
  const auto deregistration = owner.start([](Endpoint& end) {
    end.memory.deregister();
    fill(end.memory.bytes(), 2);
  });
  EXPECT_TRUE(eventually([&] { return deregistration.has_answered() || !output.text().empty(); }));
  const bool waited = !deregistration.has_answered();
  if (waited) {
    EXPECT_TRUE(output.mentions(std::to_string(writer.pid())));
  }
  writer.resume();
  deregistration.get();
  EXPECT_EQ(writes.get(), IBV_WC_REM_ACCESS_ERR);
  owner.run([](Endpoint& end) { EXPECT_TRUE(end.memory.holds({{0, kMiB, 2}})); });
  return waited;
}

TEST(StoppedWriter, IsAwaitedAndNamedByDeregistrationOnlyOnAdoptedPages) {
  std::mt19937 random(1);
  // Nothing revokes a memcpy that is half done.
  const bool must_wait = intended_tier() == 1;
  bool waited = false;
  for (int attempt = 0; attempt < (must_wait ? 20 : 3) && !waited; ++attempt)
    waited = deregister_under_a_stopped_writer(random);
  EXPECT_EQ(waited, must_wait);
}

}  // namespace
}  // namespace softhca::test
