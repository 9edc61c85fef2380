// What a QP does with traffic in each state.

#include "support/transfer.h"
#include "support/wait.h"

namespace softhca::test {
namespace {

void reconnect(Pair& pair) {
  pair.local.qp.move_to(IBV_QPS_RESET);
  pair.peer.run([](Endpoint& end) { end.qp.move_to(IBV_QPS_RESET); });
  connect(pair.local.qp, pair.peer, {.send_psn = 77, .receive_psn = 77});
}

TEST(States, RtrReceivesIntoWhatInitPosted) {
  Peer peer(Shape{});
  Endpoint local;
  local.qp.connect(peer.address(), {}, IBV_QPS_INIT);
  local.receive({local.memory.sge(0, 500)}, 1);
  local.qp.connect(peer.address(), {}, IBV_QPS_RTR);
  peer.connect(local.qp.address());
  peer.run([](Endpoint& end) { EXPECT_EQ(end.qp.execute({.sges = {end.memory.put({0, 300, 1})}}), IBV_WC_SUCCESS); });
  EXPECT_TRUE(completes(local.recv_cq.get(), 1));
  EXPECT_TRUE(local.memory.holds({{0, 300, 1}}));
}

TEST(States, ErrFlushesBothQueuesInOrder) {
  Pair pair;
  Endpoint& local = pair.local;
  for (uint64_t id = 0; id < 10; ++id) {
    local.qp.post({.id = id, .flags = id % 2 == 0 ? unsigned{IBV_SEND_SIGNALED} : 0});
    local.receive({local.memory.sge(0, 100)}, id);
  }
  local.qp.move_to(IBV_QPS_ERR);
  for (uint64_t id = 0; id < 10; ++id) {
    EXPECT_TRUE(completes(local.send_cq.get(), id, IBV_WC_WR_FLUSH_ERR));
    EXPECT_TRUE(completes(local.recv_cq.get(), id, IBV_WC_WR_FLUSH_ERR));
  }
  EXPECT_TRUE(local.memory.untouched());
  EXPECT_FALSE(readable(local.context->async_fd, kWatch));
}

TEST(States, ErrFlushesWhatIsPostedLater) {
  for (const ibv_qp_type type : {IBV_QPT_RC, IBV_QPT_UC, IBV_QPT_UD}) {
    Endpoint end({.type = type});
    end.qp.connect(end.qp.address());
    end.qp.move_to(IBV_QPS_ERR);
    EXPECT_EQ(end.qp.execute({.id = 1, .flags = 0}), IBV_WC_WR_FLUSH_ERR);
    end.receive({}, 2);
    ibv_cq* cq = end.recv_cq.get();
    EXPECT_TRUE(on_rxe() ? stays_empty(cq) : completes(cq, 2, IBV_WC_WR_FLUSH_ERR));
  }
}

TEST(States, ResetDiscardsRequestsAndAllowsANewConnection) {
  Pair pair;
  pair.local.qp.post({.id = 1});
  pair.local.receive({}, 2);
  reconnect(pair);
  EXPECT_TRUE(stays_empty(pair.local.send_cq.get()));
  EXPECT_TRUE(stays_empty(pair.local.recv_cq.get()));
  expect_traffic(pair.local, pair.peer);
}

TEST(States, ResetRecoversFromAnError) {
  Pair pair;
  const Remote wrong{pair.remote.address, ~pair.remote.rkey};
  EXPECT_EQ(pair.local.qp.execute({IBV_WR_RDMA_WRITE, {pair.local.memory.sge(0, 8)}, wrong}), IBV_WC_REM_ACCESS_ERR);
  reconnect(pair);
  expect_traffic(pair.local, pair.peer);
}

TEST(States, AResetQueuePairCanServeAnotherProcess) {
  Pair pair;
  expect_traffic(pair.local, pair.peer);
  Peer successor(Shape{});
  pair.local.qp.move_to(IBV_QPS_RESET);
  connect(pair.local.qp, successor);
  expect_traffic(pair.local, successor);
}

TEST(States, ResetAndDestroyRemoveOnlyTheirOwnCompletions) {
  for (const bool destroy : {false, true}) {
    Endpoint end;
    for (uint64_t id = 0; id < 3; ++id) {
      QueuePair& qp = end.add_qp();
      qp.connect(qp.address());
      qp.receive({}, id);
      qp.move_to(IBV_QPS_ERR);
    }
    if (destroy) end.qps[1] = QueuePair(end.pd.get(), end.qp_init_attr());
    if (!destroy) end.qps[1].move_to(IBV_QPS_RESET);
    for (const uint64_t id : unless_rxe<std::vector<uint64_t>>({0, 2}, {0, 1, 2})) {
      EXPECT_TRUE(completes(end.recv_cq.get(), id, IBV_WC_WR_FLUSH_ERR));
    }
    EXPECT_FALSE(poll_one(end.recv_cq.get()));
  }
}

TEST(States, RightsCanChangeInRts) {
  Pair pair;
  expect_inbound(pair.local, pair.peer, {IBV_WR_RDMA_READ, 100});
  ASSERT_EQ(pair.local.qp.try_modify({{.qp_access_flags = IBV_ACCESS_REMOTE_WRITE}, IBV_QP_ACCESS_FLAGS}), 0);
  expect_inbound(pair.local, pair.peer, {IBV_WR_RDMA_WRITE, 100});
  pair.peer.run([remote = pair.local.memory.remote()](Endpoint& end) {
    EXPECT_EQ(end.qp.execute({IBV_WR_RDMA_READ, {end.memory.sge(0, 8)}, remote}), IBV_WC_REM_INV_REQ_ERR);
  });
}

constexpr Transition kDrain{{.qp_state = IBV_QPS_SQD, .en_sqd_async_notify = 1},
                            IBV_QP_STATE | IBV_QP_EN_SQD_ASYNC_NOTIFY};

TEST(Sqd, HoldsNewSendsUntilRts) {
  Pair pair;
  Endpoint& local = pair.local;
  ASSERT_EQ(local.qp.try_modify(kDrain), 0);
  EXPECT_TRUE(raises(local.context.get(), IBV_EVENT_SQ_DRAINED, local.qp.get()));
  EXPECT_EQ(local.qp.query().sq_draining, 0);
  local.qp.post({IBV_WR_RDMA_WRITE, {local.memory.put({0, 100, 1})}, pair.remote, 1});
  EXPECT_TRUE(stays_empty(local.send_cq.get()));
  pair.peer.run([](Endpoint& end) { EXPECT_TRUE(end.memory.untouched()); });
  local.qp.move_to(IBV_QPS_RTS);
  SKIP_ON_RXE("does not restart the send queue");
  EXPECT_TRUE(completes(local.send_cq.get(), 1));
  pair.peer.run([](Endpoint& end) { EXPECT_TRUE(end.memory.holds({{0, 100, 1}})); });
}

TEST(Sqd, StillResponds) {
  Pair pair;
  pair.local.qp.move_to(IBV_QPS_SQD);
  for (const auto opcode : {IBV_WR_SEND, IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ}) {
    expect_inbound(pair.local, pair.peer, {opcode, 5000});
  }
  EXPECT_EQ(readable(pair.local.context->async_fd, kWatch), unless_rxe(false, true)) << "no event was asked for";
}

TEST(Sqd, DrainsOnlyOnceAStartedSendHasFinished) {
  SKIP_ON_RXE("reports the queue drained while a send awaits an RNR retry");
  Pair pair;
  Endpoint& local = pair.local;
  local.qp.post({.id = 1});
  EXPECT_TRUE(stays_empty(local.send_cq.get()));
  ASSERT_EQ(local.qp.try_modify(kDrain), 0);
  EXPECT_FALSE(readable(local.context->async_fd, kWatch));
  EXPECT_EQ(local.qp.query().sq_draining, 1);
  pair.peer.run([](Endpoint& end) { end.receive({}); });
  EXPECT_TRUE(completes(local.send_cq.get(), 1));
  EXPECT_TRUE(raises(local.context.get(), IBV_EVENT_SQ_DRAINED, local.qp.get()));
}

class Sqe : public testing::TestWithParam<ibv_qp_type> {};

TEST_P(Sqe, FlushesSendsButStillReceivesAndCanResume) {
  SKIP_ON_RXE("goes to ERR instead");
  Pair pair({.type = GetParam()});
  Endpoint& local = pair.local;
  ibv_sge bad = local.memory.sge(0, 100);
  bad.lkey = ~bad.lkey;
  EXPECT_EQ(local.qp.execute({.sges = {bad}}), IBV_WC_LOC_PROT_ERR);
  ASSERT_EQ(local.qp.state(), IBV_QPS_SQE);
  EXPECT_EQ(local.qp.execute({}), IBV_WC_WR_FLUSH_ERR);
  expect_inbound(local, pair.peer, {IBV_WR_SEND, 500});
  local.qp.move_to(IBV_QPS_RTS);
  expect_outbound(local, pair.peer, {IBV_WR_SEND, 500});
}

INSTANTIATE_TEST_SUITE_P(, Sqe, testing::Values(IBV_QPT_UC, IBV_QPT_UD),
                         [](const auto& type) { return name_of(type.param); });

}  // namespace
}  // namespace softhca::test
