// On-demand paging of explicit regions.
#include "support/peer.h"
#include "support/process.h"
#include "support/wait.h"

namespace softhca::test {
namespace {

class Paging : public testing::Test {
 protected:
  void SetUp() override {
    SKIP_ON_RXE("has no on-demand paging");
    mr_ = register_memory(pair_.local.pd.get(), pages_.bytes(), kAllAccess | IBV_ACCESS_ON_DEMAND);
  }
  ibv_wc_status peer_writes(size_t length, uint64_t seed) {
    return pair_.peer.run([=, to = remote_of(*mr_)](Endpoint& end) {
      return end.qp.execute({IBV_WR_RDMA_WRITE, {end.memory.put({0, length, seed})}, to});
    });
  }
  void replace_pages(int protection) {
    ASSERT_EQ(mmap(pages_.data(), pages_.size(), protection, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0),
              pages_.data());
  }

  Pair pair_;
  Pages pages_{8 * kPage};
  Owned<ibv_mr> mr_;
};

TEST_F(Paging, TouchesNoPageUntilAdvised) {
  EXPECT_EQ(resident_pages(pages_.bytes()), 0U);
  ibv_sge sge = sge_of(*mr_, 0, 3 * kPage);
  ASSERT_EQ(ibv_advise_mr(mr_->pd, IBV_ADVISE_MR_ADVICE_PREFETCH_WRITE, IBV_ADVISE_MR_FLAG_FLUSH, &sge, 1), 0);
  EXPECT_EQ(resident_pages(pages_.bytes()), 3U);
  sge = pair_.local.memory.sge(0, kPage);
  EXPECT_EQ(ibv_advise_mr(mr_->pd, IBV_ADVISE_MR_ADVICE_PREFETCH, IBV_ADVISE_MR_FLAG_FLUSH, &sge, 1), EINVAL);
}

TEST_F(Paging, FollowsTheMappingWhenPagesAreReplaced) {
  ASSERT_EQ(peer_writes(pages_.size(), 1), IBV_WC_SUCCESS);
  replace_pages(PROT_READ | PROT_WRITE);
  ASSERT_EQ(peer_writes(pages_.size(), 2), IBV_WC_SUCCESS);
  EXPECT_TRUE(matches(pages_.bytes(), 2));
}

TEST_F(Paging, AMissingTargetFailsTheRequest) {
  replace_pages(PROT_NONE);
  EXPECT_EQ(peer_writes(100, 1), IBV_WC_REM_ACCESS_ERR);
}

TEST_F(Paging, AMissingSourceFailsTheRequest) {
  replace_pages(PROT_NONE);
  EXPECT_EQ(pair_.local.qp.execute({IBV_WR_RDMA_WRITE, {sge_of(*mr_, 0, 100)}, pair_.remote}), IBV_WC_LOC_PROT_ERR);
}

TEST_F(Paging, AMissingReceiveBufferFailsTheReceive) {
  replace_pages(PROT_NONE);
  pair_.local.receive({sge_of(*mr_, 0, 100)});
  EXPECT_EQ(pair_.peer.run([](Endpoint& end) { return end.qp.execute({.sges = {end.memory.sge(0, 8)}}); }),
            IBV_WC_REM_OP_ERR);
  EXPECT_TRUE(completes(pair_.local.recv_cq.get(), 0, IBV_WC_LOC_PROT_ERR));
}

}  // namespace
}  // namespace softhca::test
