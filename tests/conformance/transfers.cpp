// Every opcode that moves a buffer, on every transport that has it, through both posting interfaces.

#include <utility>
#include <vector>

#include "support/transfer.h"
#include "support/wait.h"

namespace softhca::test {
namespace {

struct Operation {
  ibv_qp_type type;
  ibv_wr_opcode opcode;
  PostApi api;
};

void PrintTo(const Operation& operation, std::ostream* out) {
  *out << name_of(operation.type) << name_of(operation.opcode) << (operation.api == PostApi::kWr ? "ByWr" : "");
}

std::vector<Operation> operations(bool (*wanted)(const Operation&)) {
  std::vector<Operation> all;
  for (const PostApi api : {PostApi::kPostSend, PostApi::kWr}) {
    for (const ibv_qp_type type : {IBV_QPT_RC, IBV_QPT_UC, IBV_QPT_UD}) {
      all.push_back({type, IBV_WR_SEND, api});
      all.push_back({type, IBV_WR_SEND_WITH_IMM, api});
      if (type != IBV_QPT_UD) all.push_back({type, IBV_WR_RDMA_WRITE, api});
      if (type != IBV_QPT_UD) all.push_back({type, IBV_WR_RDMA_WRITE_WITH_IMM, api});
      if (type == IBV_QPT_RC) all.push_back({type, IBV_WR_RDMA_READ, api});
    }
  }
  std::erase_if(all, [&](const Operation& operation) { return !wanted(operation); });
  return all;
}

class Transfers : public testing::TestWithParam<Operation> {
 protected:
  // Leaves out what a datagram cannot carry.
  void check(Transfer transfer) {
    if (GetParam().type == IBV_QPT_UD && transfer.length > mtu_) return;
    transfer.opcode = GetParam().opcode;
    expect_outbound(pair_.local, pair_.peer, transfer);
  }

  void use_memory(size_t size, size_t skew = 0) {
    const auto replace = [=](Endpoint& end) { end.use_memory(Region(end.pd.get(), size, kAllAccess, skew)); };
    replace(pair_.local);
    pair_.peer.run(replace);
  }

  Pair pair_{{.type = GetParam().type, .memory = 32 * kKiB, .api = GetParam().api}};
  size_t mtu_ = mtu_bytes(query_port(pair_.local.context.get()).active_mtu);
};

TEST_P(Transfers, SmallSizes) {
  for (const size_t edge : {1, 4, 8, 16, 32, 64, 128, 256, 1024, 2048, 4096, 8192, 16384}) {
    for (const size_t length : {edge - 1, edge, edge + 1}) check({.length = length});
  }
}

TEST_P(Transfers, MisalignedAndAcrossPageEdges) {
  for (const size_t length : {1, 9, 64, 65, 1000, 4097}) {
    for (const size_t offset : {size_t{1}, size_t{7}, kPage - 1, kPage - 4, 2 * kPage - length}) {
      check({.length = length, .requester_offset = offset, .responder_offset = 3});
      check({.length = length, .requester_offset = 6, .responder_offset = offset});
    }
  }
}

TEST_P(Transfers, GatheredAndScattered) {
  if (GetParam().api == PostApi::kWr) {
    SKIP_ON_RXE("gets the length of an ibv_wr_* list wrong");
  }
  for (const size_t length : {8, 64, 65, 1000, 20'000}) {
    for (const auto& [gathered, scattered] : {std::pair<size_t, size_t>{1, 7}, {2, 3}, {8, 1}, {5, 5}}) {
      check({.length = length,
             .requester_offset = 5,
             .responder_offset = kPage - 20,
             .requester_pieces = gathered,
             .responder_pieces = is_send(GetParam().opcode) ? scattered : 1});
    }
  }
}

INSTANTIATE_TEST_SUITE_P(, Transfers, testing::ValuesIn(operations([](const Operation&) { return true; })),
                         testing::PrintToStringParamName());

using InlineTransfers = Transfers;

TEST_P(InlineTransfers, UpToTheGrant) {
  for (const size_t length : {0U, 1U, 63U, 64U, 65U, pair_.local.qp.granted().max_inline_data}) {
    check({.length = length, .requester_offset = 3, .responder_offset = kPage - 30, .flags = IBV_SEND_INLINE});
  }
  if (GetParam().api == PostApi::kWr) {
    SKIP_ON_RXE("gets the length of an ibv_wr_* list wrong");
  }
  for (const size_t length : {9U, 65U, pair_.local.qp.granted().max_inline_data}) {
    check({.length = length, .requester_pieces = 3, .flags = IBV_SEND_INLINE});
  }
}

INSTANTIATE_TEST_SUITE_P(, InlineTransfers, testing::ValuesIn(operations([](const Operation& operation) {
                           return operation.opcode != IBV_WR_RDMA_READ;
                         })),
                         testing::PrintToStringParamName());

using LargeTransfers = Transfers;

TEST_P(LargeTransfers, AroundPowersOfTwo) {
  for (const size_t edge : {64 * kKiB, 256 * kKiB, kMiB}) {
    use_memory(edge + kPage);
    for (const size_t length : {edge - 1, edge, edge + 1, edge + 8}) check({.length = length});
  }
}

TEST_P(LargeTransfers, SeveralMebibytesInARegionWithPartPages) {
  const size_t size = 3 * kMiB + 4321;
  use_memory(size, 1001);
  check({.length = size});
  check({.length = size - 200,
         .requester_offset = 1,
         .responder_offset = 2,
         .requester_pieces = 4,
         .responder_pieces = is_send(GetParam().opcode) ? 3U : 1U});
}

INSTANTIATE_TEST_SUITE_P(, LargeTransfers, testing::ValuesIn(operations([](const Operation& operation) {
                           return operation.type != IBV_QPT_UD && operation.api == PostApi::kPostSend;
                         })),
                         testing::PrintToStringParamName());

TEST(Paths, EveryMtuCarriesTraffic) {
  for (int mtu = IBV_MTU_256; mtu <= query_port(open_device().get()).active_mtu; ++mtu) {
    Pair pair({}, {.mtu = static_cast<ibv_mtu>(mtu)});
    expect_traffic(pair.local, pair.peer);
  }
}

TEST(Paths, AGlobalRouteCarriesTraffic) {
  Pair pair({}, {.global = true});
  expect_traffic(pair.local, pair.peer);
}

TEST(Paths, EachDirectionHasItsOwnPsn) {
  Pair pair({}, {.send_psn = 5, .receive_psn = 0xff'ffff}, {.send_psn = 0xff'ffff, .receive_psn = 5});
  expect_traffic(pair.local, pair.peer);
}

TEST(Paths, AQueuePairCanTalkToItself) {
  Endpoint end;
  end.qp.connect(end.qp.address());
  end.receive({end.memory.sge(10'000, 5000)}, 1);
  EXPECT_EQ(end.qp.execute({.sges = {end.memory.put({0, 5000, 1})}}), IBV_WC_SUCCESS);
  EXPECT_TRUE(completes(end.recv_cq.get(), 1));
  EXPECT_EQ(end.qp.execute({IBV_WR_RDMA_READ, {end.memory.sge(20'000, 5000)}, end.memory.remote()}), IBV_WC_SUCCESS);
  EXPECT_TRUE(end.memory.holds({{0, 5000, 1}, {10'000, 5000, 1}, {20'000, 5000, 1}}));
}

TEST(Paths, TwoContextsOfOneProcessCanTalk) {
  Endpoint from;
  Endpoint to;
  from.qp.connect(to.qp.address());
  to.qp.connect(from.qp.address());
  EXPECT_EQ(from.qp.execute({IBV_WR_RDMA_WRITE, {from.memory.put({1, 9000, 1})}, to.memory.remote() + 2}),
            IBV_WC_SUCCESS);
  EXPECT_TRUE(to.memory.holds({{2, 9000, 1}}));
}

TEST(Paths, ManyConnectionsKeepTheirMessagesApart) {
  constexpr size_t kCount = 40;
  constexpr size_t kLength = 1000;
  Pair pair;
  for (size_t i = 0; i < kCount; ++i) {
    QueuePair& qp = pair.local.add_qp();
    qp.connect(pair.peer.run([i, address = qp.address()](Endpoint& end) {
      QueuePair& other = end.add_qp();
      other.connect(address);
      other.receive({end.memory.sge(i * kLength, kLength)}, i);
      return other.address();
    }));
  }
  for (size_t i = kCount; i-- > 0;) {
    const ibv_sge sge = pair.local.memory.put({0, kLength, 1, i * kLength});
    EXPECT_EQ(pair.local.qps[i].execute({.sges = {sge}}), IBV_WC_SUCCESS);
  }
  pair.peer.run([](Endpoint& end) {
    for (size_t i = 0; i < kCount; ++i) {
      const ibv_wc completion = next_completion(end.recv_cq.get());
      EXPECT_EQ(completion.qp_num, end.qps.at(completion.wr_id).get()->qp_num);
    }
    EXPECT_TRUE(end.memory.holds({{0, kCount * kLength, 1}}));
  });
}

}  // namespace
}  // namespace softhca::test
