// An aligned WRITE or READ of 2, 4, 8 or 16 bytes is never seen half done, at either end.

#include <algorithm>
#include <array>
#include <thread>

#include "support/peer.h"
#include "support/wait.h"

namespace softhca::test {
namespace {

using Vector [[gnu::vector_size(16), gnu::may_alias]] = uint64_t;

// Every whole word here has all bits clear, or all set. Each end's memory has one of each, and one that changes.
constexpr size_t kClear = 0;
constexpr size_t kSet = 64;
constexpr size_t kChanging = 128;

template <typename Number>
bool is_whole(const void* word) {
  const Number seen = *static_cast<const volatile Number*>(word);
  return seen == 0 || static_cast<Number>(~seen) == 0;
}

bool is_whole(const void* word, size_t size) {
  if (size == 2) return is_whole<uint16_t>(word);
  if (size == 4) return is_whole<uint32_t>(word);
  if (size == 8) return is_whole<uint64_t>(word);
  const Vector seen = *static_cast<const volatile Vector*>(word);
  return seen[0] == seen[1] && (seen[0] == 0 || ~seen[0] == 0);
}

uint8_t* changing_word(const Endpoint& end) { return &end.memory.bytes()[kChanging]; }

void lay_out_words(Endpoint& end) {
  std::ranges::fill(end.memory.bytes(), 0);
  std::ranges::fill(end.memory.bytes().subspan(kSet, sizeof(Vector)), 0xff);
}

// Calls `act` with 0, 1, 2 and so on: as often as fits into a moment, and on a slow machine still a few times.
template <typename Act>
void repeat_for_a_moment(Act act) {
  const auto end = Clock::now() + Milliseconds(25);
  for (size_t round = 0; round < 8 || Clock::now() < end; ++round) act(round);
}

class AlignedWord : public testing::TestWithParam<size_t> {
 protected:
  AlignedWord() {
    lay_out_words(local_);
    pair_.peer.run([](Endpoint& end) { lay_out_words(end); });
  }

  // How often this process's CPU finds its changing word torn while `change` runs.
  size_t torn_during(const std::function<void()>& change) const {
    size_t torn = 0;
    {
      const std::jthread watcher([&, word = changing_word(local_), size = size_](const std::stop_token& stop) {
        while (!stop.stop_requested()) {
          for (int i = 0; i < 1000; ++i) torn += is_whole(word, size) ? 0 : 1;
        }
      });
      change();
    }
    return torn;
  }

  Pair pair_{{.memory = kPage}};
  Endpoint& local_ = pair_.local;
  size_t size_ = GetParam();
};

TEST_P(AlignedWord, IsWholeAtEachEnd) {
  const auto write = [size = size_, target = local_.memory.remote() + kChanging](Endpoint& end) {
    repeat_for_a_moment([&](size_t round) {
      const ibv_sge source = end.memory.sge(round % 2 == 0 ? kSet : kClear, size);
      ASSERT_EQ(end.qp.execute({IBV_WR_RDMA_WRITE, {source}, target}), IBV_WC_SUCCESS);
    });
  };
  EXPECT_EQ(torn_during([&] { pair_.peer.run(write); }), 0U) << "at the target of a WRITE";

  const auto read = [&](size_t round) {
    const Remote source = pair_.remote + (round % 2 == 0 ? kSet : kClear);
    ASSERT_EQ(local_.qp.execute({IBV_WR_RDMA_READ, {local_.memory.sge(kChanging, size_)}, source}), IBV_WC_SUCCESS);
  };
  EXPECT_EQ(torn_during([&] { repeat_for_a_moment(read); }), 0U) << "at the sink of a READ";

  const std::jthread storer([word = reinterpret_cast<Vector*>(changing_word(local_))](const std::stop_token& stop) {
    for (Vector next{}; !stop.stop_requested();) {
      for (int i = 0; i < 1000; ++i) *static_cast<volatile Vector*>(word) = next = ~next;
    }
  });
  const size_t torn = pair_.peer.run([size = size_, source = local_.memory.remote() + kChanging](Endpoint& end) {
    size_t count = 0;
    repeat_for_a_moment([&](size_t /*round*/) {
      ASSERT_EQ(end.qp.execute({IBV_WR_RDMA_READ, {end.memory.sge(kChanging, size)}, source}), IBV_WC_SUCCESS);
      count += is_whole(changing_word(end), size) ? 0 : 1;
    });
    return count;
  });
  EXPECT_EQ(torn, 0U) << "at the source of a READ";
}

INSTANTIATE_TEST_SUITE_P(, AlignedWord, testing::Values(2, 4, 8, 16), testing::PrintToStringParamName());

}  // namespace
}  // namespace softhca::test
