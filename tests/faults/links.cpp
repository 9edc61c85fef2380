// The faults of a link.
#include "faults/fault.h"

namespace softhca::test {
namespace {

void expect_port_event(ibv_context* context, ibv_event_type type) {
  const ibv_async_event event = next_async_event(context);
  EXPECT_EQ(event.event_type, type);
  EXPECT_EQ(event.element.port_num, 1);
}

TEST(LinkDown, AQpSurvivesAnOutageShorterThanItsRetries) {
  Pair pair({}, {.timeout = 13});
  const Clock::time_point start = Clock::now();
  const Fault fault("link-down,for=50ms");
  EXPECT_EQ(pair.local.qp.execute(write_of(pair)), IBV_WC_SUCCESS);
  EXPECT_GE(Clock::now() - start, Milliseconds(50));
  const auto hears = [](Endpoint& end) {
    expect_port_event(end.context.get(), IBV_EVENT_PORT_ERR);
    expect_port_event(end.context.get(), IBV_EVENT_PORT_ACTIVE);
    EXPECT_TRUE(end.memory.holds({{0, 8, 1}}));
  };
  hears(pair.local);
  pair.peer.run(hears);
}

TEST(LinkDown, ALongerOneExhaustsTheRetriesOfBothEnds) {
  Peer peer({}, {.environment = {"SOFTHCA_NODE=b"}});
  Endpoint here;
  connect(here.qp, peer, kImpatient);
  {
    const Fault fault("link-down");
    expect_port_event(here.context.get(), IBV_EVENT_PORT_ERR);
    EXPECT_EQ(query_port(here.context.get()).state, IBV_PORT_DOWN);
    expect_nothing_at(peer);
    EXPECT_EQ(write_from(peer, here.memory), IBV_WC_RETRY_EXC_ERR);
    EXPECT_EQ(here.qp.execute({.opcode = IBV_WR_RDMA_WRITE}), IBV_WC_RETRY_EXC_ERR);
  }
  expect_port_event(here.context.get(), IBV_EVENT_PORT_ACTIVE);
  EXPECT_EQ(query_port(here.context.get()).state, IBV_PORT_ACTIVE);
}

TEST(Partition, CutsANodeOffFromTheOthersWithNoEvent) {
  Peer far({}, {.environment = {"SOFTHCA_NODE=b"}});
  Pair near({}, kImpatient);
  QueuePair& across = near.local.add_qp();
  connect(across, far, kImpatient);
  const Fault fault("partition,node=default");
  EXPECT_EQ(near.local.qp.execute(write_of(near)), IBV_WC_SUCCESS);
  EXPECT_EQ(write_from(far, near.local.memory), IBV_WC_RETRY_EXC_ERR);
  EXPECT_EQ(across.execute({.opcode = IBV_WR_RDMA_WRITE}), IBV_WC_RETRY_EXC_ERR);
  EXPECT_EQ(query_port(near.local.context.get()).state, IBV_PORT_ACTIVE);
  EXPECT_FALSE(readable(near.local.context->async_fd, kWatch));

  const Fault everything("partition");
  EXPECT_EQ(near.local.qp.execute(write_of(near)), IBV_WC_RETRY_EXC_ERR);
}

TEST(Drop, RcRecoversAndEachAtomicTakesEffectOnce) {
  Pair pair({}, {.timeout = 5});
  // Atomic, since ThreadSanitizer cannot see an order that passes through another process.
  pair.peer.run([](Endpoint& end) { std::atomic_ref(end.memory.word(0)) = 0; });
  const Fault fault("drop,rate=0.2");
  for (uint64_t i = 0; i < 200; ++i) {
    ASSERT_EQ(pair.local.qp.execute({.opcode = IBV_WR_ATOMIC_FETCH_AND_ADD,
                                     .sges = {pair.local.memory.sge(0, 8)},
                                     .remote = pair.remote,
                                     .compare_add = 1}),
              IBV_WC_SUCCESS);
    ASSERT_EQ(pair.local.memory.word(0), i);
  }
  EXPECT_GT(fault.firings(), 10);
}

TEST(Drop, RcExhaustsItsRetriesIfAllAreLost) {
  Pair pair({}, kImpatient);
  const Fault fault("drop");
  EXPECT_EQ(pair.local.qp.execute(write_of(pair)), IBV_WC_RETRY_EXC_ERR);
  expect_nothing_at(pair.peer);
}

TEST(Drop, UcAndUdLoseTheMessage) {
  for (const ibv_qp_type type : {IBV_QPT_UC, IBV_QPT_UD}) {
    Pair pair({.type = type});
    pair.peer.run([](Endpoint& end) {
      for (int i = 0; i < 4; ++i) end.receive({end.memory.sge(0, 8)});
    });
    const Fault fault("drop,every=2");
    for (uint32_t i = 1; i <= 4; ++i)
      EXPECT_EQ(pair.local.qp.execute({.opcode = IBV_WR_SEND_WITH_IMM, .immediate = i}), IBV_WC_SUCCESS);
    pair.peer.run([](Endpoint& end) {
      EXPECT_EQ(next_completion(end.recv_cq.get()).imm_data, htobe32(1));
      EXPECT_EQ(next_completion(end.recv_cq.get()).imm_data, htobe32(3));
      EXPECT_TRUE(stays_empty(end.recv_cq.get()));
    });
  }
}

TEST(Delay, HoldsARequestBackFromThePeer) {
  Pair pair;
  {
    const Fault fault("delay,time=30ms,jitter=10ms");
    const Clock::time_point start = Clock::now();
    EXPECT_EQ(pair.local.qp.execute({.opcode = IBV_WR_RDMA_WRITE}), IBV_WC_SUCCESS);
    EXPECT_GE(Clock::now() - start, Milliseconds(20));
  }
  const Fault fault("delay,time=1h");
  pair.local.qp.post(write_of(pair));
  expect_nothing_at(pair.peer);
  EXPECT_TRUE(stays_empty(pair.local.send_cq.get()));
}

TEST(Bandwidth, RequestsTakeTheirTurnsOnTheLink) {
  Pair pair;
  const Fault fault("bandwidth,speed=40Mbit");
  const Request request = write_of(pair, 0, 50'000);
  const Clock::time_point start = Clock::now();
  for (int i = 0; i < 5; ++i) pair.local.qp.post(request);
  for (int i = 1; i <= 5; ++i) {
    EXPECT_TRUE(completes(pair.local.send_cq.get(), 0));
    EXPECT_GE(Clock::now() - start, Milliseconds(10 * i));
  }
  pair.peer.run([](Endpoint& end) { EXPECT_TRUE(end.memory.holds({{0, 50'000, 1}})); });
}

}  // namespace
}  // namespace softhca::test
