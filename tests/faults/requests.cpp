// `wc-error`.
#include "faults/fault.h"

namespace softhca::test {
namespace {

TEST(WcError, ALocalOneFlushesTheRestAndThePeerSeesNothing) {
  for (const ibv_wc_status status :
       {IBV_WC_RETRY_EXC_ERR, IBV_WC_RNR_RETRY_EXC_ERR, IBV_WC_LOC_PROT_ERR, IBV_WC_GENERAL_ERR}) {
    Pair pair({}, kImpatient);
    const Fault fault("wc-error,wr_id=2,status=" + std::to_string(status));
    pair.local.receive({pair.local.memory.sge(100, 8)}, 9);
    pair.local.qp.post({.opcode = IBV_WR_RDMA_WRITE, .id = 1});
    pair.local.qp.post(write_of(pair, 2));
    pair.local.qp.post(write_of(pair, 3));
    EXPECT_TRUE(completes(pair.local.send_cq.get(), 1));
    EXPECT_TRUE(completes(pair.local.send_cq.get(), 2, status));
    EXPECT_TRUE(completes(pair.local.send_cq.get(), 3, IBV_WC_WR_FLUSH_ERR));
    EXPECT_TRUE(completes(pair.local.recv_cq.get(), 9, IBV_WC_WR_FLUSH_ERR));
    expect_nothing_at(pair.peer);
    EXPECT_EQ(write_from(pair.peer, pair.local.memory), IBV_WC_RETRY_EXC_ERR);
  }
}

TEST(WcError, ARemoteOneEndsThePeersQpWithItsEvent) {
  for (const auto& row : {std::pair{IBV_WC_REM_ACCESS_ERR, IBV_EVENT_QP_ACCESS_ERR},
                          {IBV_WC_REM_INV_REQ_ERR, IBV_EVENT_QP_REQ_ERR},
                          {IBV_WC_REM_OP_ERR, IBV_EVENT_QP_FATAL}}) {
    Pair pair;
    pair.peer.run([](Endpoint& end) { end.receive({end.memory.sge(0, 8)}, 9); });
    const Fault fault("wc-error,status=" + std::to_string(row.first), pair.local.qp.get());
    EXPECT_EQ(pair.local.qp.execute(write_of(pair)), row.first);
    pair.peer.run([event = row.second](Endpoint& end) {
      EXPECT_TRUE(raises(end.context.get(), event, end.qp.get()));
      EXPECT_TRUE(completes(end.recv_cq.get(), 9, IBV_WC_WR_FLUSH_ERR));
      EXPECT_TRUE(end.memory.untouched());
    });
  }
}

TEST(WcError, AReceiveFailsWhenAMessageTakesIt) {
  Pair pair;
  const Fault fault("wc-error,opcode=recv,nth=2,status=LOC_LEN_ERR");
  for (const uint64_t id : {1, 2, 3}) pair.local.receive({pair.local.memory.sge(0, 8)}, id);
  pair.peer.run([](Endpoint& end) {
    EXPECT_EQ(end.qp.execute({IBV_WR_SEND, {end.memory.sge(0, 8)}}), IBV_WC_SUCCESS);
    EXPECT_EQ(end.qp.execute({IBV_WR_SEND, {end.memory.sge(0, 8)}}), IBV_WC_REM_INV_REQ_ERR);
  });
  EXPECT_TRUE(completes(pair.local.recv_cq.get(), 1));
  EXPECT_TRUE(completes(pair.local.recv_cq.get(), 2, IBV_WC_LOC_LEN_ERR));
  EXPECT_TRUE(completes(pair.local.recv_cq.get(), 3, IBV_WC_WR_FLUSH_ERR));
}

TEST(WcError, AnUnreliableQpGetsOnlyWhatItCould) {
  Pair pair({.type = IBV_QPT_UC});
  const Fault never("wc-error,status=RETRY_EXC_ERR");
  EXPECT_EQ(pair.local.qp.execute(write_of(pair)), IBV_WC_SUCCESS);
  const Fault local("wc-error,status=LOC_PROT_ERR");
  EXPECT_EQ(pair.local.qp.execute(write_of(pair)), IBV_WC_LOC_PROT_ERR);
  EXPECT_EQ(pair.local.qp.state(), IBV_QPS_SQE);
  EXPECT_EQ(never.firings(), 0);
}

}  // namespace
}  // namespace softhca::test
