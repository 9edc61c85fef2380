// Shows that a run under softhca really uses the memory tier that it is named for.

#include <sys/uio.h>

#include "support/filter.h"
#include "support/peer.h"
#include "support/process.h"
#include "support/wait.h"

namespace softhca::test {
namespace {

bool process_vm_is_refused() { return process_vm_readv(getpid(), nullptr, 0, nullptr, 0, 0) < 0 && errno == EPERM; }

TEST(Tier, IsTheIntendedOne) {
  const int tier = intended_tier();
  if (tier == 0) GTEST_SKIP() << "SOFTHCA_TEST_TIER is not set";
  EXPECT_EQ(is_adopted(Endpoint().memory.bytes().data()), tier == 1);
  EXPECT_EQ(process_vm_is_refused(), tier == 3);

  // A write to a stopped target lands without process_vm_writev on tier 1, with it on tier 2, and not at all on tier 3.
  Peer target(Shape{});
  Peer writer(Shape{});
  EXPECT_EQ(target.run([](Endpoint& end) { return is_adopted(end.memory.bytes().data()); }), tier == 1);
  target.connect(writer.address());
  writer.connect(target.address());
  const Remote remote = target.memory();
  target.suspend();
  writer.run([=](Endpoint& end) {
    if (tier == 1) refuse("process_vm");
    end.qp.post({IBV_WR_RDMA_WRITE, {end.memory.put({0, 3 * kPage, 1})}, remote});
    EXPECT_TRUE(tier == 3 ? stays_empty(end.send_cq.get()) : completes(end.send_cq.get(), 0));
  });
  target.resume();
  if (tier == 3) writer.run([](Endpoint& end) { EXPECT_TRUE(completes(end.send_cq.get(), 0)); });
  target.run([](Endpoint& end) { EXPECT_TRUE(end.memory.holds({{0, 3 * kPage, 1}})); });
}

}  // namespace
}  // namespace softhca::test
