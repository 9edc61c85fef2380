// A process joins a fabric, or meets a peer, while it is short of something.

#include <array>

#include "scale/heap.h"
#include "scale/shortages.h"
#include "support/descriptor.h"
#include "support/process.h"
#include "support/transfer.h"
#include "support/wait.h"

namespace softhca::test {
namespace {

// Returns 0 or the errno.
int try_to_open(const auto& shortage) {
  ibv_context* context = nullptr;
  int error = 0;
  {
    const auto lack = shortage();
    errno = 0;
    ibv_device** devices = ibv_get_device_list(nullptr);
    if (devices != nullptr && *devices != nullptr) context = ibv_open_device(*devices);
    error = errno;
    if (devices != nullptr) ibv_free_device_list(devices);
  }
  return Owned<ibv_context>(context) ? 0 : error != 0 ? error : -1;
}

class FirstContact : public testing::Test {
 protected:
  // `shortage` takes the number of the attempt, and leaves more with each.
  void expect_open_to_fail_until_it_can(auto shortage, int error, int other_error) {
    peer_.run([=] {
      const std::set<int> descriptors = open_descriptors();
      int attempt = 0;
      while (const int seen = try_to_open([&] { return shortage(attempt); })) {
        SCOPED_TRACE(attempt);
        ASSERT_TRUE(seen == error || seen == other_error) << "errno " << seen;
        ASSERT_EQ(open_descriptors(), descriptors);
        ASSERT_FALSE(has_mapping("memfd:softhca"));
        ASSERT_TRUE(eventually([] { return thread_count() == 1; }));
        ASSERT_LT(++attempt, 5000);
      }
      EXPECT_GT(attempt, 0);
    });
    expect_peer_to_work();
  }

  // The peer connects, and posts a WRITE. Any of that may fail, but it must end, and a success must be one.
  void expect_a_request_to_end(auto shortage) {
    peer_.open();
    const Address address = local_.qp.address();
    local_.qp.connect(peer_.address());
    const bool has_succeeded = peer_.run([shortage, address, remote = local_.memory.remote()](Endpoint& end) {
      std::array steps{end.qp.transition(IBV_QPS_INIT, address, kImpatient),
                       end.qp.transition(IBV_QPS_RTR, address, kImpatient),
                       end.qp.transition(IBV_QPS_RTS, address, kImpatient)};
      Request write{IBV_WR_RDMA_WRITE, {end.memory.put({0, 100, 1})}, remote};
      ibv_send_wr request = end.qp.work_request(write);
      ibv_send_wr* refused = nullptr;
      const auto lack = shortage();
      for (Transition& step : steps) {
        if (ibv_modify_qp(end.qp.get(), &step.attr, step.mask) != 0) return false;
      }
      if (ibv_post_send(end.qp.get(), &request, &refused) != 0) return false;
      return next_completion(end.send_cq.get()).status == IBV_WC_SUCCESS;
    });
    EXPECT_TRUE(has_succeeded ? local_.memory.holds({{0, 100, 1}}) : local_.memory.untouched());
    expect_peer_to_work();
  }

  // On a new connection, in the same contexts.
  void expect_peer_to_work() {
    local_.qp.move_to(IBV_QPS_RESET);
    local_.memory.restore_background();
    peer_.run([] {
      if (!peer_endpoint()) peer_endpoint().emplace();
      peer_endpoint()->qp.move_to(IBV_QPS_RESET);
      peer_endpoint()->memory.restore_background();
    });
    connect(local_.qp, peer_);
    expect_traffic(local_, peer_);
  }

  Descriptor output_{memfd_create("output", MFD_CLOEXEC), "memfd_create"};
  Peer peer_{{.output = output_.get()}};
  Endpoint local_;
};

TEST_F(FirstContact, OpeningWithTooFewDescriptors) {
  expect_open_to_fail_until_it_can([](int attempt) { return only_descriptors(attempt); }, EMFILE, EMFILE);
}

TEST_F(FirstContact, OpeningWithTooLittleHeap) {
  expect_open_to_fail_until_it_can([](int attempt) { return HeapRation(attempt); }, ENOMEM, ENOMEM);
}

// EAGAIN is pthread_create's word for a stack that it cannot map.
TEST_F(FirstContact, OpeningWithTooLittleAddressSpace) {
  expect_open_to_fail_until_it_can([](int attempt) { return LoweredLimit(RLIMIT_AS, attempt * kMiB / 2); }, ENOMEM,
                                   EAGAIN);
}

TEST_F(FirstContact, ARequestWithNoDescriptors) {
  expect_a_request_to_end([] { return only_descriptors(0); });
}

TEST_F(FirstContact, ARequestWithNoAddressSpace) {
  expect_a_request_to_end([] { return no_address_space(); });
}

TEST_F(FirstContact, ARequestWithNoHeap) {
  expect_a_request_to_end([] { return EmptyHeap(); });
}

TEST(ADatagramWithNoAddressSpace, TakesNoReceiveWithIt) {
  Pair pair({.type = IBV_QPT_UD});
  for (uint64_t id = 0; id < 3; ++id) pair.local.receive({pair.local.memory.sge(0, 8)}, id);
  pair.peer.run([](Endpoint& end) { EXPECT_EQ(end.qp.execute({.sges = {end.memory.sge(0, 8)}}), IBV_WC_SUCCESS); });
  EXPECT_EQ(next_completion(pair.local.recv_cq.get()).wr_id, 0U);
  // The sender has not mapped the part of the segment that holds this ring.
  must(ibv_resize_cq(pair.local.recv_cq.get(), 1 << 20), "ibv_resize_cq");
  pair.peer.run([](Endpoint& end) {
    Request send{.sges = {end.memory.put({0, 8, 1})}};
    ibv_send_wr request = end.qp.work_request(send);
    ibv_send_wr* refused = nullptr;
    {
      const LoweredLimit lack = no_address_space();
      ASSERT_EQ(ibv_post_send(end.qp.get(), &request, &refused), 0);
      ASSERT_EQ(next_completion(end.send_cq.get()).status, IBV_WC_GENERAL_ERR);
    }
    end.qp.move_to(IBV_QPS_RTS);
    EXPECT_EQ(end.qp.execute(send), IBV_WC_SUCCESS);
  });
  const ibv_wc completion = next_completion(pair.local.recv_cq.get());
  EXPECT_EQ(completion.status, IBV_WC_SUCCESS);
  EXPECT_EQ(completion.wr_id, 1U);
}

}  // namespace
}  // namespace softhca::test
