// The UDP port space: finding a service, and multicast.
#include "cm/support.h"

namespace softhca::test {
namespace {

TEST(Services, AreFoundAndReached) {
  const EventChannel events;
  const CmId listener(events, RDMA_PS_UDP);
  CmId client(events, RDMA_PS_UDP);
  client.request(own_address(), listener.listen(), {.private_data = "who", .private_data_len = 3});
  const CmEvent request = events.expect(RDMA_CM_EVENT_CONNECT_REQUEST);
  EXPECT_EQ(request.private_data, std::string("who").append(177, '\0'));
  CmId server(events, request);
  server.accept({.private_data = "me", .private_data_len = 2});
  const CmEvent found = events.expect(RDMA_CM_EVENT_ESTABLISHED);
  EXPECT_EQ(found.id, client.get());
  EXPECT_EQ(found.private_data, std::string("me").append(134, '\0'));
  EXPECT_EQ(found.ud.qp_num, server->qp->qp_num);
  EXPECT_EQ(found.ud.qkey, RDMA_UDP_QKEY);
  server.receive(500);
  client.send(500, 3, &found.ud);
  EXPECT_TRUE(server.receives(500, 3));
}

TEST(Services, ThatAreAbsentOrRefuseAreUnreachable) {
  const EventChannel events;
  CmId lonely(events, RDMA_PS_UDP);
  lonely.request(own_address(), 7);
  EXPECT_EQ(events.expect(RDMA_CM_EVENT_UNREACHABLE).status, 1);

  const CmId listener(events, RDMA_PS_UDP);
  CmId client(events, RDMA_PS_UDP);
  client.request(own_address(), listener.listen());
  const CmId server(events, events.expect(RDMA_CM_EVENT_CONNECT_REQUEST));
  ASSERT_EQ(rdma_reject(server.get(), nullptr, 0), 0);
  EXPECT_EQ(events.expect(RDMA_CM_EVENT_UNREACHABLE).status, 2);
}

struct Member {
  explicit Member(const char* group_text) : group(socket_address(group_text)) {
    must(id.try_bind(own_address()), "rdma_bind_addr");
    id.create_qp();
    must(rdma_join_multicast(id.get(), as_sockaddr(group), this), "rdma_join_multicast");
    joined = events.expect(RDMA_CM_EVENT_MULTICAST_JOIN);
    id.receive(300);
  }
  ~Member() { leave(); }
  int leave() { return errno_of(rdma_leave_multicast(id.get(), as_sockaddr(group))); }

  sockaddr_storage group;
  EventChannel events;
  CmId id{events, RDMA_PS_UDP};
  CmEvent joined;
};

TEST(Groups, ReachTheirMembersAndNobodyElse) {
  Member sender("239.1.2.3");
  Member member("239.1.2.3");
  Member leaver("239.1.2.3");
  Member stranger("239.1.2.4");
  EXPECT_EQ(sender.joined.ud.private_data, &sender);
  EXPECT_EQ(sender.joined.ud.qp_num, 0xffffffU);
  ASSERT_EQ(leaver.leave(), 0);
  sender.id.send(300, 4, &sender.joined.ud);
  EXPECT_TRUE(member.id.receives(300, 4));
  EXPECT_TRUE(stays_empty(leaver.id.recv_cq.get()));
  EXPECT_TRUE(stays_empty(stranger.id.recv_cq.get()));
}

TEST(Groups, NeedAnAdapter) {
  const EventChannel events;
  const CmId id(events, RDMA_PS_UDP);
  sockaddr_storage group = socket_address("239.1.2.3");
  EXPECT_EQ(errno_of(rdma_join_multicast(id.get(), as_sockaddr(group), nullptr)), EINVAL);
}

}  // namespace
}  // namespace softhca::test
