// When the bytes of a SEND that waits in its completion reach their buffer, on the default adapter.

#include <algorithm>
#include <array>

#include "support/peer.h"
#include "support/process.h"
#include "support/transfer.h"
#include "support/wait.h"

namespace softhca::test {
namespace {

constexpr size_t kSmall = 48;
constexpr size_t kFlag = 1024;

void send_small(Peer& peer, uint64_t seed) {
  peer.run([=](Endpoint& end) {
    EXPECT_EQ(end.qp.execute({.sges = {end.memory.put({0, kSmall, seed})}}), IBV_WC_SUCCESS);
  });
}

void touch_flag(Pair& pair, ibv_wr_opcode opcode) {
  pair.peer.run([=, flag = pair.local.memory.remote() + kFlag](Endpoint& end) {
    EXPECT_EQ(end.qp.execute({opcode, {end.memory.sge(kFlag, 8)}, flag}), IBV_WC_SUCCESS);
  });
}

class SmallSend : public testing::Test {
 protected:
  // Leaves it waiting for its poll.
  void arrive_in(std::span<uint8_t> bytes) {
    std::ranges::fill(bytes, 0);
    mr_ = register_memory(local_.pd.get(), bytes);
    local_.receive({sge_of(*mr_, bytes.size() - kSmall, kSmall)}, 7);
    send_small(pair_.peer, 1);
    ASSERT_TRUE(all_zero(bytes));
  }
  void destroy_queues() {
    ibv_qp_init_attr elsewhere = local_.qp_init_attr();
    elsewhere.recv_cq = elsewhere.send_cq;
    local_.qp = QueuePair(local_.pd.get(), elsewhere);
    local_.recv_cq.reset();
  }
  void resize() const { must(ibv_resize_cq(local_.recv_cq.get(), 1000), "ibv_resize_cq"); }
  testing::AssertionResult is_polled() const { return completes(local_.recv_cq.get(), 7); }

  std::array<uint8_t, kSmall> buffer_{};
  Pair pair_;
  Endpoint& local_ = pair_.local;
  Owned<ibv_mr> mr_;
};

TEST_F(SmallSend, IsNotWrittenByDestruction) {
  arrive_in(buffer_);
  destroy_queues();
  mr_.reset();
  EXPECT_TRUE(all_zero(buffer_));
}

TEST_F(SmallSend, IsNotWrittenByAResetNorByTheNextConnection) {
  arrive_in(buffer_);
  local_.qp.move_to(IBV_QPS_RESET);
  pair_.peer.run([](Endpoint& end) { end.qp.move_to(IBV_QPS_RESET); });
  connect(local_.qp, pair_.peer);
  touch_flag(pair_, IBV_WR_RDMA_WRITE);
  EXPECT_FALSE(poll_one(local_.recv_cq.get()));
  EXPECT_TRUE(all_zero(buffer_));
}

TEST_F(SmallSend, WaitsThroughAResizeAndAnErrorForItsPoll) {
  arrive_in(buffer_);
  resize();
  local_.qp.move_to(IBV_QPS_ERR);
  EXPECT_TRUE(all_zero(buffer_));
  EXPECT_TRUE(is_polled());
  EXPECT_TRUE(matches(buffer_, 1));
}

TEST_F(SmallSend, LandsBeforeAWriteThatFollowsAResize) {
  arrive_in(buffer_);
  resize();
  touch_flag(pair_, IBV_WR_RDMA_WRITE);
  EXPECT_TRUE(matches(buffer_, 1));
  buffer_ = {};
  EXPECT_TRUE(is_polled());
  EXPECT_TRUE(all_zero(buffer_));
}

TEST_F(SmallSend, IsWrittenAfterDeregistrationByItsPollAlone) {
  arrive_in(buffer_);
  mr_.reset();
  touch_flag(pair_, IBV_WR_RDMA_WRITE);
  EXPECT_TRUE(all_zero(buffer_));
  EXPECT_TRUE(is_polled());
  EXPECT_TRUE(matches(buffer_, 1));
}

TEST_F(SmallSend, SparesADeregisteredBufferThatHasChanged) {
  arrive_in(buffer_);
  mr_.reset();
  fill(buffer_, 2);
  EXPECT_TRUE(is_polled());
  EXPECT_TRUE(matches(buffer_, 2));
}

// In these two the new contents equal the old, so only the freeing tells them apart.
TEST_F(SmallSend, SparesADeregisteredBufferThatWasFreed) {
  auto bytes = std::make_unique<std::array<uint8_t, 200>>();
  arrive_in(*bytes);
  mr_.reset();
  bytes.reset();
  const std::vector<std::vector<uint8_t>> reused(16, std::vector<uint8_t>(200));
  EXPECT_TRUE(is_polled());
  for (const std::vector<uint8_t>& block : reused) EXPECT_TRUE(all_zero(block));
}

TEST_F(SmallSend, SparesADeregisteredBufferThatWasMappedOver) {
  Pages pages(kPage);
  arrive_in(pages.bytes());
  mr_.reset();
  const Pages next(kPage, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, pages.release());
  EXPECT_TRUE(is_polled());
  EXPECT_TRUE(all_zero(next.bytes()));
}

struct Queues {
  ibv_qp_type type;
  bool srq;
};

void PrintTo(const Queues& queues, std::ostream* out) { *out << name_of(queues.type) << (queues.srq ? "Srq" : ""); }

class SmallSends : public testing::TestWithParam<Queues> {
 protected:
  Pair pair_{{.type = GetParam().type, .srq = GetParam().srq}};
  Endpoint& local_ = pair_.local;
};

TEST_P(SmallSends, LandOnceBeforeALaterOneSidedRequest) {
  const std::span<uint8_t> bytes = local_.memory.bytes().first(2 * kSmall);
  for (const ibv_wr_opcode opcode : {IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ, IBV_WR_ATOMIC_FETCH_AND_ADD}) {
    if (GetParam().type == IBV_QPT_UC && opcode != IBV_WR_RDMA_WRITE) continue;
    SCOPED_TRACE(name_of(opcode));
    for (const size_t id : {0, 1}) {
      local_.receive({local_.memory.sge(id * kSmall, kSmall)}, id);
      send_small(pair_.peer, id);
    }
    touch_flag(pair_, opcode);
    EXPECT_TRUE(matches(bytes.first(kSmall), 0));
    EXPECT_TRUE(matches(bytes.last(kSmall), 1));
    std::ranges::fill(bytes, 0);
    for (const size_t id : {0, 1}) EXPECT_TRUE(completes(local_.recv_cq.get(), id));
    EXPECT_TRUE(all_zero(bytes));
  }
}

// The WRITE goes to the SEND's own buffer, so bytes that the poll stores late, or a second time, show.
TEST_P(SmallSends, NeverOverwriteALaterWriteWhileThePollRacesWithIt) {
  constexpr uint64_t kMessages = 50;
  for (int round = 0; round < 10; ++round) {
    local_.memory.restore_background();
    for (uint64_t id = 0; id < kMessages; ++id) local_.receive({local_.memory.sge(id * kSmall, kSmall)}, id);
    const auto sending = pair_.peer.start([remote = local_.memory.remote()](Endpoint& end) {
      const ibv_sge sent = end.memory.put({kMessages * kSmall, kSmall, 1});
      end.memory.put({0, kMessages * kSmall, 2});
      for (size_t offset = 0; offset < kMessages * kSmall; offset += kSmall) {
        end.qp.post({.sges = {sent}, .flags = 0});
        ASSERT_EQ(end.qp.execute({IBV_WR_RDMA_WRITE, {end.memory.sge(offset, kSmall)}, remote + offset}),
                  IBV_WC_SUCCESS);
      }
    });
    for (uint64_t id = 0; id < kMessages; ++id) EXPECT_TRUE(completes(local_.recv_cq.get(), id));
    sending.get();
    ASSERT_TRUE(local_.memory.holds({{0, kMessages * kSmall, 2}}));
  }
}

INSTANTIATE_TEST_SUITE_P(, SmallSends,
                         testing::Values(Queues{IBV_QPT_RC, false}, Queues{IBV_QPT_RC, true},
                                         Queues{IBV_QPT_UC, false}),
                         testing::PrintToStringParamName());

TEST(SmallSendToAStoppedTarget, LandsBeforeAReadWithoutItsHelp) {
  Pair pair;
  Endpoint& local = pair.local;
  pair.peer.run([](Endpoint& end) { end.receive({end.memory.sge(0, kSmall)}); });
  // On tier 3 every WRITE needs the target's thread.
  if (intended_tier() != 3) pair.peer.suspend();
  EXPECT_EQ(local.qp.execute({.sges = {local.memory.put({0, kSmall, 1})}}), IBV_WC_SUCCESS);
  EXPECT_EQ(local.qp.execute({IBV_WR_RDMA_READ, {local.memory.sge(kFlag, kSmall)}, pair.remote}), IBV_WC_SUCCESS);
  EXPECT_TRUE(matches(local.memory.bytes().subspan(kFlag, kSmall), 1));
}

}  // namespace
}  // namespace softhca::test
