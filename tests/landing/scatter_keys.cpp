// The profile keys that say which SENDs wait for their poll.

#include "support/peer.h"
#include "support/wait.h"

namespace softhca::test {
namespace {

// Whether a SEND is still missing from its buffer before the poll, at a receiver whose adapter has that setting.
bool waits_for_poll(const char* setting, ibv_qp_type type, size_t length, bool write_follows = false) {
  Peer receiver(Shape{.type = type}, {.wrapper = {SOFTHCA_COMMAND, "run", "--set", setting, "--"}});
  Endpoint sender({.type = type});
  connect(sender.qp, receiver);
  // One entry, with room for a routing header, since only a message that needs one copy may wait.
  const size_t start = type == IBV_QPT_UD ? sizeof(ibv_grh) : 0;
  receiver.run([](Endpoint& end) { end.qp.receive({end.memory.sge(0, kKiB)}); });
  EXPECT_EQ(sender.qp.execute({.sges = {sender.memory.put({0, length, 1})}}), IBV_WC_SUCCESS);
  if (write_follows) {
    EXPECT_EQ(sender.qp.execute({IBV_WR_RDMA_WRITE, {sender.memory.sge(0, 8)}, receiver.memory() + kKiB}),
              IBV_WC_SUCCESS);
  }
  return receiver.run([=](Endpoint& end) {
    const std::span<uint8_t> buffer = end.memory.bytes().subspan(start, length);
    const bool is_missing = !matches(buffer, 1);
    EXPECT_TRUE(completes(end.recv_cq.get(), 0));
    EXPECT_TRUE(matches(buffer, 1));
    return is_missing;
  });
}

TEST(ScatterKeys, BytesIsTheLongestSendThatWaits) {
  EXPECT_TRUE(waits_for_poll("inline_scatter_bytes=20", IBV_QPT_RC, 20));
  EXPECT_FALSE(waits_for_poll("inline_scatter_bytes=20", IBV_QPT_RC, 21));
  EXPECT_FALSE(waits_for_poll("inline_scatter_bytes=0", IBV_QPT_RC, 4));
}

TEST(ScatterKeys, QpTypesSaysWhereOneWaits) {
  EXPECT_TRUE(waits_for_poll("inline_scatter_qp_types=ud", IBV_QPT_UD, 16));
  EXPECT_FALSE(waits_for_poll("inline_scatter_qp_types=ud", IBV_QPT_RC, 16));
  EXPECT_FALSE(waits_for_poll("inline_scatter_qp_types=rc", IBV_QPT_UD, 16));
}

TEST(ScatterKeys, OrderedSaysWhetherAWriteMayOvertakeIt) {
  EXPECT_TRUE(waits_for_poll("inline_scatter_ordered=false", IBV_QPT_RC, 16, true));
  EXPECT_FALSE(waits_for_poll("inline_scatter_ordered=true", IBV_QPT_RC, 16, true));
}

}  // namespace
}  // namespace softhca::test
