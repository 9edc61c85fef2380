// An aligned WRITE or READ of 2, 4, 8 or 16 bytes is never seen half done, at either end.

#include <sched.h>

#include <algorithm>
#include <atomic>
#include <thread>
#include <utility>

#include "support/peer.h"
#include "support/wait.h"

namespace softhca::test {
namespace {

using Vector [[gnu::vector_size(16), gnu::may_alias]] = uint64_t;

// Every whole word here has all bits clear, or all set. Each end's memory has one of each, and one that changes.
constexpr size_t kClear = 0;
constexpr size_t kSet = 64;
constexpr size_t kChanging = 128;

// What one CPU has seen of a word.
struct Sightings {
  std::atomic<size_t> changes = 0;
  size_t torn = 0;
  bool was_set = false;

  void look(const void* word, size_t size) {
    if (size == 2) return look<uint16_t>(word);
    if (size == 4) return look<uint32_t>(word);
    if (size == 8) return look<uint64_t>(word);
    const Vector seen = *static_cast<const volatile Vector*>(word);
    note((seen[0] | seen[1]) == 0, ~(seen[0] & seen[1]) == 0);
  }

 private:
  template <typename Number>
  void look(const void* word) {
    const Number seen = *static_cast<const volatile Number*>(word);
    note(seen == 0, static_cast<Number>(~seen) == 0);
  }
  void note(bool is_clear, bool is_set) {
    if (!is_clear && !is_set) ++torn;
    if (std::exchange(was_set, is_set) != is_set) ++changes;
  }
};

uint8_t* changing_word(const Endpoint& end) { return &end.memory.bytes()[kChanging]; }

void lay_out_words(Endpoint& end) {
  std::ranges::fill(end.memory.bytes(), 0);
  std::ranges::fill(end.memory.bytes().subspan(kSet, sizeof(Vector)), 0xff);
}

// A word tears only while both sides run at once, which its changes show. A machine with one free core gives up.
void repeat_until_seen(const Sightings& sightings, const std::function<void()>& act) {
  const auto limit = Clock::now() + Milliseconds(50);
  do {
    act();
  } while (sightings.changes < 2000 && Clock::now() < limit);
}

// Keeps this thread to the odd or the even ones of its cores, or else a busy machine may run both sides on one.
void keep_to_cores(int parity) {
  cpu_set_t cores;
  must(sched_getaffinity(0, sizeof cores, &cores), "sched_getaffinity");
  for (int core = 0, count = 0; core < CPU_SETSIZE; ++core) {
    if (CPU_ISSET(core, &cores) && count++ % 2 != parity) CPU_CLR(core, &cores);
  }
  if (CPU_COUNT(&cores) != 0) must(sched_setaffinity(0, sizeof cores, &cores), "sched_setaffinity");
}

class AlignedWord : public testing::TestWithParam<size_t> {
 protected:
  AlignedWord() {
    lay_out_words(local_);
    pair_.peer.run([](Endpoint& end) {
      lay_out_words(end);
      keep_to_cores(1);
    });
  }

  // How often this process's CPU finds its changing word torn while `change` is repeated.
  size_t torn_by(const std::function<void()>& change) const {
    Sightings sightings;
    {
      const std::jthread watcher([&, word = changing_word(local_)](const std::stop_token& stop) {
        keep_to_cores(0);
        while (!stop.stop_requested()) {
          for (int i = 0; i < 1000; ++i) sightings.look(word, size_);
        }
      });
      const std::jthread changer([&] {
        keep_to_cores(1);
        repeat_until_seen(sightings, change);
      });
    }
    return sightings.torn;
  }

  Pair pair_{{.memory = kPage}};
  Endpoint& local_ = pair_.local;
  size_t size_ = GetParam();
};

TEST_P(AlignedWord, IsWholeAtEachEnd) {
  const auto write = [size = size_, target = local_.memory.remote() + kChanging](Endpoint& end) {
    for (int i = 0; i < 100; ++i) {
      const ibv_sge source = end.memory.sge(i % 2 == 0 ? kSet : kClear, size);
      ASSERT_EQ(end.qp.execute({IBV_WR_RDMA_WRITE, {source}, target}), IBV_WC_SUCCESS);
    }
  };
  EXPECT_EQ(torn_by([&] { pair_.peer.run(write); }), 0U) << "at the target of a WRITE";

  const auto read = [&] {
    const ibv_sge sink = local_.memory.sge(kChanging, size_);
    for (const size_t source : {kSet, kClear})
      ASSERT_EQ(local_.qp.execute({IBV_WR_RDMA_READ, {sink}, pair_.remote + source}), IBV_WC_SUCCESS);
  };
  EXPECT_EQ(torn_by(read), 0U) << "at the sink of a READ";

  const std::jthread storer([word = reinterpret_cast<Vector*>(changing_word(local_))](const std::stop_token& stop) {
    keep_to_cores(0);
    for (Vector next{}; !stop.stop_requested();) {
      for (int i = 0; i < 1000; ++i) *static_cast<volatile Vector*>(word) = next = ~next;
    }
  });
  const size_t torn = pair_.peer.run([size = size_, source = local_.memory.remote() + kChanging](Endpoint& end) {
    Sightings sightings;
    repeat_until_seen(sightings, [&] {
      ASSERT_EQ(end.qp.execute({IBV_WR_RDMA_READ, {end.memory.sge(kChanging, size)}, source}), IBV_WC_SUCCESS);
      sightings.look(changing_word(end), size);
    });
    return sightings.torn;
  });
  EXPECT_EQ(torn, 0U) << "at the source of a READ";
}

INSTANTIATE_TEST_SUITE_P(, AlignedWord, testing::Values(2, 4, 8, 16), testing::PrintToStringParamName());

}  // namespace
}  // namespace softhca::test
