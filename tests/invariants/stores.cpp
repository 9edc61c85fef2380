// Registering and deregistering lose no store, whoever makes it.

#include <sys/time.h>

#include <atomic>
#include <csignal>

#include "invariants/tools.h"
#include "support/process.h"
#include "support/wait.h"

namespace softhca::test {
namespace {

constexpr size_t kPages = 64;

// A counter in every page. A lost store leaves one of them behind the others.
class Counters {
 public:
  std::span<uint8_t> bytes() const { return pages_.bytes(); }
  uint64_t rounds() const { return rounds_; }

  void advance() {
    for (size_t page = 0; page < kPages; ++page) counter(page) = counter(page) + 1;
    ++rounds_;
  }

  void expect_none_lost() const {
    for (size_t page = 0; page < kPages; ++page) ASSERT_EQ(uint64_t{counter(page)}, rounds()) << "in page " << page;
  }

 private:
  volatile uint64_t& counter(size_t page) const { return *reinterpret_cast<uint64_t*>(pages_.data() + page * kPage); }

  Pages pages_{kPages * kPage};
  std::atomic<uint64_t> rounds_ = 0;
};

void while_a_thread_stores(Counters& counters, const std::function<void()>& action) {
  const size_t threads = thread_count();
  {
    const std::jthread storer([&](const std::stop_token& stop) {
      while (!stop.stop_requested()) counters.advance();
    });
    ASSERT_TRUE(eventually([&] { return counters.rounds() > 0; }));
    action();
  }
  counters.expect_none_lost();
  EXPECT_TRUE(eventually([&] { return thread_count() == threads; }));
}

TEST(Stores, ByAThreadSurviveRegistration) {
  const Endpoint end;
  Counters counters;
  while_a_thread_stores(counters, [&] {
    for (int trial = 0; trial < 200; ++trial) register_memory(end.pd.get(), counters.bytes());
    const auto mr = register_memory(end.pd.get(), counters.bytes());
    EXPECT_FALSE(is_adopted(mr->addr));
  });
}

TEST(Stores, ByAThreadSurviveDeregistrationOfAdoptedPages) {
  Peer(Shape{}).run([](Endpoint& end) {
    for (int trial = 0; trial < 30; ++trial) {
      Counters counters;
      auto mr = register_memory(end.pd.get(), counters.bytes());
      if (trial == 0) expect_tier(mr->addr);
      while_a_thread_stores(counters, [&] { mr.reset(); });
      EXPECT_FALSE(is_adopted(counters.bytes().data()));
    }
  });
}

TEST(Stores, ByASignalHandlerSurviveBoth) {
  Peer(Shape{}).run([](Endpoint& end) {
    static Counters counters;
    counters.advance();
    std::signal(SIGALRM, [](int) { counters.advance(); });
    const itimerval often{{0, 200}, {0, 200}};
    must(setitimer(ITIMER_REAL, &often, nullptr), "setitimer");
    while (counters.rounds() < 200) register_memory(end.pd.get(), counters.bytes());
    std::signal(SIGALRM, SIG_IGN);
    counters.expect_none_lost();
  });
}

// The first region is registered beside a thread, so the second adopts its pages while the peer is writing to them.
TEST(Stores, ByAPeerSurviveAnOverlappingRegistration) {
  constexpr size_t kSize = kMiB;
  constexpr size_t kStep = 256;
  Peer owner(Shape{});
  Endpoint writer({.memory = kSize});
  connect(writer.qp, owner);
  const Remote remote = owner.run([](Endpoint& end) {
    const IdleThread idle;
    end.use_memory(Region(end.pd.get(), kSize));
    return end.memory.remote();
  });
  const auto churn = owner.start([](Endpoint& end) {
    while (!asked_to_stop()) register_memory(end.pd.get(), end.memory.bytes());
  });
  for (size_t offset = 0; offset < kSize; offset += kStep) {
    const ibv_sge sge = writer.memory.put({offset, kStep, 1, offset});
    ASSERT_EQ(writer.qp.execute({IBV_WR_RDMA_WRITE, {sge}, remote + offset}), IBV_WC_SUCCESS);
  }
  churn.stop();
  owner.run([](Endpoint& end) { EXPECT_TRUE(end.memory.holds({{0, kSize, 1}})); });
}

}  // namespace
}  // namespace softhca::test
