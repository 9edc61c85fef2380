// UD multicast.
#include "support/peer.h"
#include "support/wait.h"

namespace softhca::test {
namespace {

constexpr ibv_gid kGroup{.raw = {0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff, 239, 9, 9, 9}};
constexpr uint16_t kGroupLid = 0xc001;

void join_group(Endpoint& end) {
  end.qp.connect({kGroupLid, kGroup, 0xffffff}, {.global = true});
  must(ibv_attach_mcast(end.qp.get(), &kGroup, kGroupLid), "ibv_attach_mcast");
  end.receive({end.memory.sge(0, 900)}, 1);
  end.receive({end.memory.sge(1000, 900)}, 2);
}

void leave_group(Endpoint& end) { must(ibv_detach_mcast(end.qp.get(), &kGroup, kGroupLid), "ibv_detach_mcast"); }

TEST(Multicast, EachAttachedQpGetsOneCopy) {
  SKIP_ON_RXE("delivers nothing to this group when it is attached without the connection manager");
  constexpr Shape kShape{.type = IBV_QPT_UD};
  std::array peers{Peer(kShape), Peer(kShape), Peer(kShape)};
  for (Peer& peer : peers) peer.run([](Endpoint& end) { join_group(end); });
  peers[0].run([](Endpoint& end) { EXPECT_EQ(ibv_attach_mcast(end.qp.get(), &kGroup, kGroupLid), 0); });
  peers[2].run([](Endpoint& end) { leave_group(end); });
  Endpoint sender(kShape);
  sender.qp.connect({kGroupLid, kGroup, 0xffffff}, {.global = true});
  ASSERT_EQ(sender.qp.execute({.sges = {sender.memory.put({0, 900, 4})}}), IBV_WC_SUCCESS);
  for (Peer& member : std::span(peers).first(2)) {
    member.run([](Endpoint& end) {
      EXPECT_TRUE(completes(end.recv_cq.get(), 1));
      EXPECT_TRUE(stays_empty(end.recv_cq.get()));
      EXPECT_TRUE(end.memory.holds({{0, 900, 4}}));
      leave_group(end);
    });
  }
  peers[2].run([](Endpoint& end) { EXPECT_TRUE(stays_empty(end.recv_cq.get())); });
}

TEST(Multicast, ComesBackToItsSenderAndOutlivesAMember) {
  SKIP_ON_RXE("delivers nothing to this group when it is attached without the connection manager");
  Peer peer(Shape{.type = IBV_QPT_UD});
  peer.run([](Endpoint& end) { join_group(end); });
  Endpoint sender({.type = IBV_QPT_UD});
  join_group(sender);
  peer.kill();
  ASSERT_EQ(sender.qp.execute({.sges = {sender.memory.put({5000, 900, 4})}}), IBV_WC_SUCCESS);
  EXPECT_TRUE(completes(sender.recv_cq.get(), 1));
  EXPECT_TRUE(sender.memory.holds({{0, 900, 4}, {5000, 900, 4}}));
  leave_group(sender);
}

TEST(Multicast, IsForUdAndKeepsItsQp) {
  const Endpoint connected;
  EXPECT_EQ(ibv_attach_mcast(connected.qp.get(), &kGroup, kGroupLid), EINVAL);
  Endpoint end({.type = IBV_QPT_UD});
  EXPECT_EQ(ibv_detach_mcast(end.qp.get(), &kGroup, kGroupLid), EINVAL);
  join_group(end);
  EXPECT_EQ(ibv_destroy_qp(end.qp.get()), EBUSY);
  leave_group(end);
}

}  // namespace
}  // namespace softhca::test
