// The asynchronous event queue itself. Each kind of event is tested beside what causes it.

#include <sys/epoll.h>

#include "support/descriptor.h"
#include "support/transfer.h"
#include "support/wait.h"

namespace softhca::test {
namespace {

// One receive is fewer than the limit, so the first message raises the event.
void reach_limit(Pair& pair) {
  pair.local.receive({});
  ibv_srq_attr attr{.srq_limit = 5};
  must(ibv_modify_srq(pair.local.srq.get(), &attr, IBV_SRQ_LIMIT), "ibv_modify_srq");
  pair.peer.run([](Endpoint& end) { EXPECT_EQ(end.qp.execute({}), IBV_WC_SUCCESS); });
}

class AsyncEvents : public testing::Test {
 protected:
  Pair pair_{{.srq = true}};
  ibv_context* context_ = pair_.local.context.get();
  ibv_srq* srq_ = pair_.local.srq.get();
};

TEST_F(AsyncEvents, ANonBlockingReadGivesEagain) {
  set_nonblocking(context_->async_fd);
  ibv_async_event event{};
  EXPECT_EQ(ibv_get_async_event(context_, &event), -1);
  EXPECT_EQ(errno, EAGAIN);
  reach_limit(pair_);
  EXPECT_TRUE(raises(context_, IBV_EVENT_SRQ_LIMIT_REACHED, srq_));
  EXPECT_EQ(ibv_get_async_event(context_, &event), -1);
  EXPECT_EQ(errno, EAGAIN);
}

TEST_F(AsyncEvents, WorkWithEpoll) {
  const Descriptor epoll(epoll_create1(EPOLL_CLOEXEC), "epoll_create1");
  epoll_event event{.events = EPOLLIN};
  must(epoll_ctl(epoll.get(), EPOLL_CTL_ADD, context_->async_fd, &event), "epoll_ctl");
  EXPECT_EQ(epoll_wait(epoll.get(), &event, 1, 0), 0);
  reach_limit(pair_);
  EXPECT_EQ(epoll_wait(epoll.get(), &event, 1, kDeadline.count()), 1);
  EXPECT_TRUE(raises(context_, IBV_EVENT_SRQ_LIMIT_REACHED, srq_));
  EXPECT_EQ(epoll_wait(epoll.get(), &event, 1, 0), 0);
}

TEST_F(AsyncEvents, ReachOnlyTheOwningContext) {
  const auto bystander = open_device();
  reach_limit(pair_);
  EXPECT_TRUE(raises(context_, IBV_EVENT_SRQ_LIMIT_REACHED, srq_));
  EXPECT_FALSE(readable(bystander->async_fd, kWatch));
  pair_.peer.run([](Endpoint& end) { EXPECT_FALSE(readable(end.context->async_fd, kWatch)); });
}

TEST_F(AsyncEvents, DestroyingAnObjectWithdrawsItsUnreadEvents) {
  reach_limit(pair_);
  ASSERT_TRUE(readable(context_->async_fd));
  ibv_qp_init_attr init = pair_.local.qp_init_attr();
  init.srq = nullptr;
  pair_.local.qp = QueuePair(pair_.local.pd.get(), init);
  pair_.local.srq.reset();
  EXPECT_FALSE(readable(context_->async_fd, kWatch));
}

TEST_F(AsyncEvents, ManyAreKeptInOrder) {
  SKIP_ON_RXE("raises no IBV_EVENT_QP_LAST_WQE_REACHED");
  Endpoint& local = pair_.local;
  for (int i = 0; i < 300; ++i) {
    QueuePair& qp = local.add_qp();
    qp.connect({}, {}, IBV_QPS_INIT);
    qp.move_to(IBV_QPS_ERR);
  }
  for (const QueuePair& qp : local.qps) ASSERT_TRUE(raises(context_, IBV_EVENT_QP_LAST_WQE_REACHED, qp.get()));
}

TEST(CommunicationEstablished, ComesWithTheFirstRequestInRtr) {
  SKIP_ON_RXE("raises no IBV_EVENT_COMM_EST");
  for (const ibv_qp_type type : {IBV_QPT_RC, IBV_QPT_UC}) {
    Peer peer(Shape{.type = type});
    Endpoint local({.type = type});
    local.qp.connect(peer.address(), {}, IBV_QPS_RTR);
    peer.connect(local.qp.address());
    EXPECT_FALSE(readable(local.context->async_fd, kWatch));
    expect_inbound(local, peer, {IBV_WR_SEND, 100});
    EXPECT_TRUE(raises(local.context.get(), IBV_EVENT_COMM_EST, local.qp.get()));
    expect_inbound(local, peer, {IBV_WR_SEND, 100});
    EXPECT_FALSE(readable(local.context->async_fd, kWatch));
  }
}

}  // namespace
}  // namespace softhca::test
