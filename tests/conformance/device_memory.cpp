// Memory on the adapter.
#include "support/peer.h"

namespace softhca::test {
namespace {

ibv_dm* try_alloc_dm(ibv_context* context, size_t length) {
  ibv_alloc_dm_attr attributes{.length = length};
  return ibv_alloc_dm(context, &attributes);
}

TEST(DeviceMemory, IsReachedByCopiesAndByPeers) {
  SKIP_ON_RXE("has no device memory");
  Pair pair;
  const auto dm = own(try_alloc_dm(pair.local.context.get(), kPage), "ibv_alloc_dm");
  std::vector<uint8_t> bytes(1000);
  fill(bytes, 1);
  ASSERT_EQ(ibv_memcpy_to_dm(dm.get(), 64, bytes.data(), bytes.size()), 0);
  EXPECT_EQ(ibv_memcpy_to_dm(dm.get(), kPage - 4, bytes.data(), 8), EFAULT);
  EXPECT_EQ(refusal(ibv_reg_dm_mr(pair.local.pd.get(), dm.get(), 0, kPage, kAllAccess)), EINVAL);
  const auto mr =
      own(ibv_reg_dm_mr(pair.local.pd.get(), dm.get(), 64, 2000, kAllAccess | IBV_ACCESS_ZERO_BASED), "ibv_reg_dm_mr");
  pair.peer.run([rkey = mr->rkey](Endpoint& end) {
    EXPECT_EQ(end.qp.execute({IBV_WR_RDMA_READ, {end.memory.sge(0, 1000)}, {0, rkey}}), IBV_WC_SUCCESS);
    EXPECT_TRUE(end.memory.holds({{0, 1000, 1}}));
    EXPECT_EQ(end.qp.execute({IBV_WR_RDMA_WRITE, {end.memory.put({0, 1000, 2})}, {1000, rkey}}), IBV_WC_SUCCESS);
  });
  ASSERT_EQ(ibv_memcpy_from_dm(bytes.data(), dm.get(), 1064, bytes.size()), 0);
  EXPECT_TRUE(matches(bytes, 2));
  EXPECT_EQ(ibv_free_dm(dm.get()), EBUSY);
}

TEST(DeviceMemory, IsSharedOutAmongProcesses) {
  SKIP_ON_RXE("has no device memory");
  Pair pair;
  ibv_device_attr_ex device{};
  must(ibv_query_device_ex(pair.local.context.get(), nullptr, &device), "ibv_query_device_ex");
  pair.peer.run(
      [all = device.max_dm_size](Endpoint& end) { EXPECT_NE(try_alloc_dm(end.context.get(), all), nullptr); });
  EXPECT_EQ(refusal(try_alloc_dm(pair.local.context.get(), 64)), ENOMEM);
  pair.peer.kill();
  EXPECT_EQ(refusal(try_alloc_dm(pair.local.context.get(), 64)), 0);
}

}  // namespace
}  // namespace softhca::test
