// RC means RC: the last byte lands last, and atomics are atomic among all peers.

#include <algorithm>
#include <array>
#include <atomic>

#include "invariants/tools.h"
#include "support/filter.h"
#include "support/process.h"
#include "support/wait.h"

namespace softhca::test {
namespace {

// Spins, because a look that comes late proves nothing.
bool await_byte(uint8_t& byte, uint8_t value) {
  return eventually([&] {
    for (int look = 0; look < 100'000; ++look) {
      if (__atomic_load_n(&byte, __ATOMIC_ACQUIRE) == value) return true;
    }
    return false;
  });
}

// Each end fills its message with the round's number, and answers once it has seen the last byte of the other's.
void ping_pong(const Endpoint& end, Remote remote, size_t offset, size_t length, bool starts) {
  constexpr uint8_t kRounds = 40;
  const std::span<uint8_t> inbox = end.memory.bytes().subspan(offset, length);
  const std::span<uint8_t> outbox = end.regions[0].bytes().first(length);
  const auto send = [&](uint8_t round) {
    std::fill(outbox.begin(), outbox.end(), round);
    EXPECT_EQ(end.qp.execute({IBV_WR_RDMA_WRITE, {end.regions[0].sge(0, length)}, remote + offset}), IBV_WC_SUCCESS);
  };
  for (uint8_t round = 1; round <= kRounds; ++round) {
    if (starts) send(round);
    ASSERT_TRUE(await_byte(inbox.back(), round));
    // memcpy leaves the head of a buffer for last, so look there first.
    const bool head_landed = inbox.front() == round;
    EXPECT_TRUE(head_landed && std::equal(inbox.begin() + 1, inbox.end(), inbox.begin())) << length << " bytes";
    if (!starts) send(round);
  }
}

TEST(Ordering, TheLastByteLandsLast) {
  constexpr size_t kRoom = kMiB + 2 * kPage;
  Pair pair({.memory = kRoom});
  pair.local.add_region(kRoom);
  pair.peer.run([](Endpoint& end) { end.add_region(kRoom); });
  const auto clear = [](Endpoint& end) { std::fill_n(end.memory.bytes().data(), kRoom, 0); };
  for (const size_t length : {size_t{13}, size_t{200}, size_t{3000}, 64 * kKiB, kMiB + 3}) {
    const size_t offset = length % 64 + 1;
    clear(pair.local);
    pair.peer.run(clear);
    const auto answers = pair.peer.start(
        [=, remote = pair.local.memory.remote()](Endpoint& end) { ping_pong(end, remote, offset, length, false); });
    ping_pong(pair.local, pair.remote, offset, length, true);
    answers.get();
  }
}

// The target takes each value away as it shows, and meanwhile adds completions of its own to the same CQ.
TEST(Ordering, AWriteLandsOnceThoughItsCompletionHasToWait) {
  constexpr uint64_t kWrites = 2000;
  constexpr uint64_t kOwn = 1;
  // Long enough for the target to look while it is being copied.
  constexpr size_t kLength = 128 * kKiB;
  constexpr size_t kLastWord = kLength - sizeof(uint64_t);
  Pair pair({.memory = kLength});
  Endpoint& target = pair.local;
  QueuePair& loop = target.add_qp();
  loop.connect(loop.address());
  const std::atomic_ref word(target.memory.word(kLastWord) = 0);
  for (uint32_t i = 0; i < target.shape.depth; ++i) target.qp.receive({});
  const auto writer = pair.peer.start([remote = target.memory.remote()](Endpoint& end) {
    for (uint64_t value = 1; value <= kWrites; ++value) {
      end.memory.word(kLastWord) = value;
      ASSERT_EQ(end.qp.execute({IBV_WR_RDMA_WRITE_WITH_IMM, {end.memory.sge(0, kLength)}, remote}), IBV_WC_SUCCESS);
    }
  });
  uint64_t last = 0;
  uint64_t repeats = 0;
  for (uint64_t received = 0; received < kWrites && !HasFailure();) {
    loop.receive({}, kOwn);
    loop.post({IBV_WR_SEND});
    if (const uint64_t value = word.exchange(0); value != 0) repeats += std::exchange(last, value) == value ? 1 : 0;
    EXPECT_EQ(next_completion(target.send_cq.get()).status, IBV_WC_SUCCESS);
    for (; next_completion(target.recv_cq.get()).wr_id != kOwn && !HasFailure(); ++received) target.qp.receive({});
  }
  writer.get();
  EXPECT_EQ(repeats, 0);
}

// As on hardware, where another thread may reuse it as soon as it sees the request's effect.
TEST(Ordering, ARequestIsReadBeforeItRuns) {
  Pair pair;
  pair.peer.run([](Endpoint& end) { std::fill_n(end.memory.bytes().data(), sizeof(ibv_send_wr), 0); });
  for (uint64_t id = 1; id <= 3; ++id) {
    Request read{IBV_WR_RDMA_READ, {pair.local.memory.sge(0, sizeof(ibv_send_wr))}, pair.remote, id};
    auto* in_its_sink = new (pair.local.memory.bytes().data()) ibv_send_wr(pair.local.qp.work_request(read));
    ibv_send_wr* bad = nullptr;
    ASSERT_EQ(ibv_post_send(pair.local.qp.get(), in_its_sink, &bad), 0);
    ASSERT_EQ(next_completion(pair.local.send_cq.get()).wr_id, id);
  }
}

constexpr uint64_t kAdds = 1500;

// Returns the sum of the values fetched, which is right overall only if no two adds saw the same one.
uint64_t add_repeatedly(const Endpoint& end, const QueuePair& qp, Remote remote) {
  const Request add{
      .opcode = IBV_WR_ATOMIC_FETCH_AND_ADD, .sges = {end.memory.sge(0, 8)}, .remote = remote, .compare_add = 1};
  uint64_t sum = 0;
  for (uint64_t i = 0; i < kAdds; ++i) {
    EXPECT_EQ(qp.execute(add), IBV_WC_SUCCESS);
    sum += end.memory.word(0);
  }
  return sum;
}

// The adders are the owner itself, a peer like it, a peer that adopts nothing, and one that is also refused process_vm.
void expect_atomic_among_all(size_t region_size) {
  std::array<Peer, 3> peers{Peer(), Peer({.environment = {"SOFTHCA_ADOPT=never"}}),
                            Peer({.environment = {"SOFTHCA_ADOPT=never"}})};
  peers[2].run([] { refuse("process_vm"); });
  Endpoint owner;
  const Region& shared = owner.add_region(region_size);
  shared.word(0) = 0;
  owner.qp.connect(owner.qp.address());
  for (Peer& peer : peers) {
    peer.open();
    connect(owner.add_qp(), peer);
  }
  std::vector<Running<uint64_t>> adders;
  adders.reserve(peers.size());
  for (Peer& peer : peers) {
    adders.push_back(
        peer.start([remote = shared.remote()](Endpoint& end) { return add_repeatedly(end, end.qp, remote); }));
  }
  ASSERT_TRUE(eventually([&] { return std::atomic_ref(shared.word(0)) > 0; }));
  uint64_t sum = add_repeatedly(owner, owner.qp, shared.remote());
  for (const auto& adder : adders) sum += adder.get();
  constexpr uint64_t kTotal = 4 * kAdds;
  EXPECT_EQ(shared.word(0), kTotal);
  EXPECT_EQ(sum, kTotal * (kTotal - 1) / 2);
}

TEST(Atomicity, OnAWholePage) { expect_atomic_among_all(16 * kPage); }

TEST(Atomicity, OnAPartPage) { expect_atomic_among_all(64); }

TEST(Atomicity, WithTheOwnersOwnInstructions) {
  Pair pair;
  const std::atomic_ref word(pair.local.memory.word(0) = 0);
  const auto adder =
      pair.peer.start([remote = pair.local.memory.remote()](Endpoint& end) { add_repeatedly(end, end.qp, remote); });
  uint64_t own_adds = 0;
  while (!adder.has_answered()) {
    for (int i = 0; i < 1000; ++i, ++own_adds) ++word;
    std::this_thread::yield();
  }
  adder.get();
  EXPECT_EQ(word, own_adds + kAdds);
}

}  // namespace
}  // namespace softhca::test
