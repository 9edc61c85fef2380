// Destroying many objects whose events have not been taken.
#include <fstream>

#include "support/endpoint.h"
#include "support/wait.h"

namespace softhca::test {
namespace {

uint64_t reads_so_far() {
  std::ifstream counters("/proc/thread-self/io");
  uint64_t value = 0;
  for (std::string name; counters >> name >> value && name != "syscr:";) {
  }
  return value;
}

class Teardown : public testing::Test {
 protected:
  // A CQ with that many events waiting in the endpoint's channel.
  Owned<ibv_cq> fired_cq(int events = 1) {
    Owned<ibv_cq> cq = create_cq(end_.context.get(), 4, end_.channel.get());
    QueuePair qp(end_.pd.get(), {.send_cq = cq.get(), .recv_cq = cq.get(), .cap = {4, 1}, .qp_type = IBV_QPT_RC});
    qp.connect(qp.address());
    for (int i = 0; i < events; ++i) {
      must(ibv_req_notify_cq(cq.get(), 0), "ibv_req_notify_cq");
      must(qp.execute({IBV_WR_RDMA_WRITE, {}, end_.memory.remote()}), "a WRITE");
    }
    return cq;
  }

  Endpoint end_;
};

TEST_F(Teardown, ACqCostsAFewReadsHoweverManyEventsWait) {
  constexpr size_t kCqs = 300;
  std::vector<Owned<ibv_cq>> cqs(kCqs);
  for (Owned<ibv_cq>& cq : cqs) cq = fired_cq();
  const uint64_t before = reads_so_far();
  cqs.clear();
  EXPECT_LT(reads_so_far() - before, 4 * kCqs);
  EXPECT_FALSE(readable(end_.channel->fd, {}));
}

TEST_F(Teardown, AChannelIsReadableExactlyWhileAnEventRemains) {
  std::vector<Owned<ibv_cq>> cqs(12);
  for (size_t i = 0; i < cqs.size(); ++i) cqs[i] = fired_cq(i % 4 == 3 && i != 3 ? 2 : 1);
  for (const size_t gone : {0, 7, 11}) cqs[gone].reset();
  for (const Owned<ibv_cq>& cq : cqs) {
    if (!cq) continue;
    EXPECT_EQ(next_cq_event(end_.channel.get()), cq.get());
  }
  EXPECT_FALSE(readable(end_.channel->fd, {}));
}

TEST_F(Teardown, OnlyTheDestroyedObjectsAsynchronousEventsGo) {
  std::array<std::optional<QueuePair>, 4> qps;
  for (std::optional<QueuePair>& qp : qps) {
    QueuePair& made = qp.emplace(end_.pd.get(), end_.qp_init_attr());
    made.connect(made.address());
    must(made.try_modify(
             {{.qp_state = IBV_QPS_SQD, .en_sqd_async_notify = 1}, IBV_QP_STATE | IBV_QP_EN_SQD_ASYNC_NOTIFY}),
         "draining");
  }
  qps[0].reset();
  qps[3].reset();
  EXPECT_TRUE(raises(end_.context.get(), IBV_EVENT_SQ_DRAINED, qps[1].value().get()));
  EXPECT_TRUE(readable(end_.context->async_fd));
  qps[2].reset();
  EXPECT_FALSE(readable(end_.context->async_fd, {}));
}

}  // namespace
}  // namespace softhca::test
