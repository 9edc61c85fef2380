// A forked child has a snapshot of registered memory, and none of the parent's queues. See also tests/starting.

#include "invariants/tools.h"
#include "starting/child.h"
#include "support/process.h"
#include "support/transfer.h"
#include "support/wait.h"

namespace softhca::test {
namespace {

class Fork : public testing::Test {
 protected:
  Fork() { expect_tier(bytes_.data()); }

  void expect_snapshot() {
    fill(bytes_, 1);
    const Child child([&] {
      EXPECT_TRUE(matches(bytes_, 1));
      fill(bytes_, 3);
    });
    fill(bytes_, 2);
    expect_inbound(local_, pair_.peer, {IBV_WR_RDMA_WRITE, bytes_.size()});
    fill(bytes_, 2);
    child.finish();
    EXPECT_TRUE(matches(bytes_, 2));
    expect_traffic(local_, pair_.peer);
  }

  Pair pair_;
  Endpoint& local_ = pair_.local;
  std::span<uint8_t> bytes_ = local_.memory.bytes();
};

TEST_F(Fork, NoStoreCrossesInEitherDirection) { expect_snapshot(); }

TEST_F(Fork, NorWithAnotherThreadRunning) {
  const IdleThread idle;
  expect_snapshot();
}

TEST_F(Fork, TheSnapshotOutlivesTheParentsRegion) {
  fill(bytes_, 1);
  const Child child([&] { EXPECT_TRUE(matches(bytes_, 1)); });
  local_.memory.deregister();
  child.finish();
}

TEST_F(Fork, AGrandchildHasASnapshotToo) {
  fill(bytes_, 1);
  Child([&] {
    const Child grandchild([&] { EXPECT_TRUE(matches(bytes_, 1)); });
    fill(bytes_, 2);
    grandchild.finish();
  }).finish();
}

TEST_F(Fork, UntouchedPagesAreNotCopied) {
  const Pages pages(64 * kMiB);
  const auto mr = register_memory(local_.pd.get(), pages.bytes());
  Child([&] { EXPECT_EQ(resident_pages(pages.bytes()), 0U); }).finish();
  EXPECT_EQ(resident_pages(pages.bytes()), 0U);
}

TEST_F(Fork, TheChildCanOpenTheDeviceAfresh) {
  Child([&] {
    Pair pair;
    pair.local.use_memory(Region(pair.local.pd.get(), bytes_, 0));
    expect_traffic(pair.local, pair.peer);
  }).finish();
  EXPECT_TRUE(local_.memory.untouched());
  expect_traffic(local_, pair_.peer);
}

TEST_F(Fork, TheParentsQueuesGiveEio) {
  Child([&] {
    ibv_wc completion{};
    EXPECT_EQ(local_.qp.try_post({.opcode = IBV_WR_RDMA_WRITE}), EIO);
    EXPECT_EQ(local_.qp.try_receive({}), EIO);
    EXPECT_EQ(local_.qp.try_modify({{.qp_state = IBV_QPS_ERR}, IBV_QP_STATE}), EIO);
    EXPECT_EQ(ibv_poll_cq(local_.send_cq.get(), 1, &completion), -EIO);
    EXPECT_EQ(ibv_req_notify_cq(local_.send_cq.get(), 0), EIO);
  }).finish();
  expect_traffic(local_, pair_.peer);
}

TEST_F(Fork, DestroyingInheritedObjectsIsHarmless) {
  Child([&] { std::destroy_at(&local_); }).finish();
  EXPECT_TRUE(local_.memory.untouched());
  expect_traffic(local_, pair_.peer);
}

TEST(ForkedPeer, AChildDoesNotKeepItsDeadParentAlive) {
  Pair pair({}, kImpatient);
  const pid_t orphan = pair.peer.run([] {
    const pid_t pid = fork();
    if (pid == 0) _exit(readable(kControlDescriptor, 4 * kDeadline) ? 0 : 1);  // Ends with the test.
    return pid;
  });
  pair.peer.kill();
  EXPECT_EQ(pair.local.qp.execute({IBV_WR_RDMA_WRITE, {pair.local.memory.sge(0, 8)}, pair.remote}),
            IBV_WC_RETRY_EXC_ERR);
  EXPECT_EQ(kill(orphan, 0), 0);
}

}  // namespace
}  // namespace softhca::test
