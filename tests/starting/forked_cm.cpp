// A forked child uses librdmacm, whose contexts, domains and channels are its parent's.
#include <fcntl.h>
#include <sys/epoll.h>

#include "cm/support.h"
#include "starting/child.h"
#include "starting/messages.h"

namespace softhca::test {
namespace {

void expect_message(CmId& from, const CmId& to) {
  to.receive(100);
  from.send(100, 7);
  EXPECT_TRUE(to.receives(100, 7));
}

// librdmacm keeps its contexts for good, so each case starts from a process of its own.
void in_a_new_process(const std::function<void()>& body) { Child(body).finish(); }

TEST(ForkedManager, ConnectsAfterItsParentHasListedTheDevices) {
  in_a_new_process([] {
    rdma_free_devices(rdma_get_devices(nullptr));
    Child([] {
      Connection connection;
      expect_message(connection.client, connection.server.value());
    }).finish();
  });
}

TEST(ForkedManager, ServesItsParentOnAnInheritedChannel) {
  in_a_new_process([] {
    constexpr uint16_t kService = 7471;
    Connection parents;
    const Descriptor listening(eventfd(0, 0), "eventfd");
    const Descriptor set(epoll_create1(0), "epoll_create1");
    const EventChannel& events = parents.server_events;
    set_nonblocking(events.get()->fd);
    epoll_event ready{EPOLLIN};
    must(epoll_ctl(set.get(), EPOLL_CTL_ADD, events.get()->fd, &ready), "epoll_ctl");
    const Child child([&] {
      const CmId listener(events);
      listener.listen(own_address(), kService);
      rdma_cm_event* event = nullptr;
      EXPECT_EQ(errno_of(rdma_get_cm_event(events.get(), &event)), EAGAIN);
      // The parent's ids must not be taken for the child's.
      std::destroy_at(&parents.listener);
      parents.server.reset();
      eventfd_write(listening.get(), 1);

      EXPECT_EQ(epoll_wait(set.get(), &ready, 1, kDeadline.count()), 1);
      CmId accepted(events, events.expect(RDMA_CM_EVENT_CONNECT_REQUEST));
      accepted.create_qp();
      accepted.receive(100);
      accepted.accept();
      events.expect(RDMA_CM_EVENT_ESTABLISHED);
      EXPECT_TRUE(accepted.receives(100, 3));
    });
    child.start();
    ASSERT_TRUE(readable(listening.get()));
    const EventChannel client_events;
    CmId client(client_events);
    client.request(own_address(), kService);
    client_events.expect(RDMA_CM_EVENT_ESTABLISHED);
    client.send(100, 3);
    child.finish();
    EXPECT_FALSE(readable(events.get()->fd, {}));
    expect_message(parents.client, parents.server.value());
  });
}

TEST(ForkedManager, RefusesTheParentsIds) {
  in_a_new_process([] {
    Connection parents;
    const auto expect_refusal = [](const std::function<int()>& call) {
      Child([&] { EXPECT_TRUE(says("parent's rdma_cm_id", [&] { EXPECT_EQ(errno_of(call()), EIO); })); }).finish();
    };
    expect_refusal([&] { return rdma_listen(parents.listener.get(), 1); });
    expect_refusal([&] {
      rdma_cm_event* event = nullptr;
      return rdma_get_cm_event(parents.server_events.get(), &event);
    });
    expect_message(parents.client, parents.server.value());
  });
}

TEST(ForkedManager, LeavesAFileThatHasTakenAChannelsNumber) {
  in_a_new_process([] {
    const int number = rdma_create_event_channel()->fd;
    const Descriptor own(eventfd(1, 0), "eventfd");
    ASSERT_EQ(dup2(own.get(), number), number);
    Child([&] { EXPECT_TRUE(readable(number, {})); }).finish();
  });
}

}  // namespace
}  // namespace softhca::test
