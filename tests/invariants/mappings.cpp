// Registered pages still behave as the program's own anonymous memory.

#include <sys/prctl.h>
#include <sys/resource.h>

#include <array>
#include <cstdlib>
#include <system_error>

#include "invariants/tools.h"
#include "support/process.h"
#include "support/transfer.h"
#include "support/wait.h"

namespace softhca::test {
namespace {

constexpr size_t kSpan = 32 * kPage;

enum class Stage { kRegistered, kDeregistered, kDeregisteredBesideAThread };

void PrintTo(Stage stage, std::ostream* out) {
  constexpr std::array kNames{"Registered", "Deregistered", "DeregisteredBesideAThread"};
  *out << kNames.at(static_cast<size_t>(stage));
}

void advance_to(Stage stage, Owned<ibv_mr>& mr) {
  if (stage == Stage::kDeregistered) mr.reset();
  if (stage != Stage::kDeregisteredBesideAThread) return;
  const IdleThread idle;
  mr.reset();
}

class Mappings : public testing::TestWithParam<Stage> {
 protected:
  Mappings() {
    fill(pages_.bytes(), 1);
    mr_ = register_memory(end_.pd.get(), pages_.bytes());
    expect_tier(pages_.data());
    neighbour_ = &end_.add_region(kSpan);
    advance_to(GetParam(), mr_);
  }

  ~Mappings() override { EXPECT_TRUE(neighbour_->untouched()); }

  // Moves the pages into the start of `place`, and grows them to fill it.
  void move_into(const Pages& place) {
    ASSERT_EQ(mremap(pages_.release(), kSpan, place.size(), MREMAP_MAYMOVE | MREMAP_FIXED, place.data()), place.data());
  }

  Endpoint end_;
  Pages pages_{kSpan};
  Owned<ibv_mr> mr_;
  Region* neighbour_;
};

TEST_P(Mappings, DontneedGivesZeroes) {
  ASSERT_EQ(madvise(pages_.data() + kPage, 2 * kPage, MADV_DONTNEED), 0);
  for (int look = 0; look < 2; ++look) {
    EXPECT_TRUE(matches(pages_.bytes().first(kPage), 1));
    EXPECT_TRUE(all_zero(pages_.bytes().subspan(kPage, 2 * kPage)));
    EXPECT_TRUE(matches(pages_.bytes().subspan(3 * kPage), 1, 3 * kPage));
    mr_.reset();
  }
}

TEST_P(Mappings, FreeSucceedsAndKeepsLaterStores) {
  ASSERT_EQ(madvise(pages_.data(), kSpan / 2, MADV_FREE), 0);
  fill(pages_.bytes().first(kSpan / 2), 1);
  mr_.reset();
  EXPECT_TRUE(matches(pages_.bytes(), 1));
}

TEST_P(Mappings, MremapMovesAndGrows) {
  const Pages place(20 * kSpan);
  move_into(place);
  EXPECT_TRUE(matches(place.bytes().first(kSpan), 1));
  EXPECT_TRUE(all_zero(place.bytes().subspan(kSpan)));
  fill(place.bytes(), 2);
  mr_.reset();
  EXPECT_TRUE(matches(place.bytes(), 2));
}

TEST_P(Mappings, MovedPagesShareNothingWithTheirOldAddress) {
  uint8_t* old_address = pages_.data();
  const Pages place(kSpan);
  move_into(place);
  const Pages successor(kSpan, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE, -1, old_address);
  const auto mr = register_memory(end_.pd.get(), successor.bytes());
  EXPECT_TRUE(all_zero(successor.bytes()));
  fill(successor.bytes(), 2);
  mr_.reset();
  EXPECT_TRUE(matches(place.bytes(), 1));
  EXPECT_TRUE(matches(successor.bytes(), 2));
}

TEST_P(Mappings, ShrinkingThenGrowingGivesZeroes) {
  ASSERT_EQ(mremap(pages_.data(), kSpan, kSpan / 2, 0), pages_.data());
  ASSERT_EQ(mremap(pages_.data(), kSpan / 2, kSpan, 0), pages_.data());
  EXPECT_TRUE(matches(pages_.bytes().first(kSpan / 2), 1));
  EXPECT_TRUE(all_zero(pages_.bytes().last(kSpan / 2)));
}

// glibc calls mremap and munmap for such a block directly, where no hook sees them.
TEST_P(Mappings, ReallocKeepsTheBytes) {
  Peer(Shape{}).run([stage = GetParam()](Endpoint& end) {
    auto* block = static_cast<uint8_t*>(std::malloc(kMiB));
    fill({block, kMiB}, 1);
    auto mr = register_memory(end.pd.get(), {block, kMiB});
    expect_tier(block + kPage);
    const Region& neighbour = end.add_region(kSpan);
    advance_to(stage, mr);
    const std::unique_ptr<uint8_t, decltype(&std::free)> grown(static_cast<uint8_t*>(std::realloc(block, 8 * kMiB)),
                                                               std::free);
    ASSERT_NE(grown, nullptr);
    fill({grown.get() + kMiB, 7 * kMiB}, 1, kMiB);
    mr.reset();
    EXPECT_TRUE(matches({grown.get(), 8 * kMiB}, 1));
    EXPECT_TRUE(neighbour.untouched());
  });
}

INSTANTIATE_TEST_SUITE_P(, Mappings,
                         testing::Values(Stage::kRegistered, Stage::kDeregistered, Stage::kDeregisteredBesideAThread),
                         testing::PrintToStringParamName());

TEST(Unmapping, BeforeDeregistrationLeavesTheNextMappingAlone) {
  Pair pair;
  const Pages pages(16 * kPage);
  fill(pages.bytes(), 1);
  auto stale = register_memory(pair.local.pd.get(), pages.bytes());
  expect_tier(pages.data());
  Pages(pages.size(), MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, pages.data()).release();
  EXPECT_TRUE(all_zero(pages.bytes()));

  pair.local.use_memory(Region(pair.local.pd.get(), pages.bytes(), 0));
  expect_traffic(pair.local, pair.peer);
  fill(pages.bytes(), 2);
  stale.reset();
  EXPECT_TRUE(matches(pages.bytes(), 2));
  expect_traffic(pair.local, pair.peer);
  pair.local.memory.deregister();
}

TEST(Unmapping, DeregistrationDoesNotFillTheHole) {
  const Endpoint end;
  const Pages pages(kSpan);
  fill(pages.bytes(), 1);
  auto mr = register_memory(end.pd.get(), pages.bytes());
  must(munmap(pages.data() + kPage, kPage), "munmap");
  mr.reset();
  EXPECT_NE(msync(pages.data() + kPage, kPage, MS_ASYNC), 0);
  EXPECT_TRUE(matches(pages.bytes().first(kPage), 1));
  EXPECT_TRUE(matches(pages.bytes().subspan(2 * kPage), 1, 2 * kPage));
}

TEST(Unmapping, HarmsNeitherEndOfARequestThatFollows) {
  for (const auto opcode : {IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ, IBV_WR_ATOMIC_FETCH_AND_ADD}) {
    SCOPED_TRACE(name_of(opcode));
    Pair pair;
    // Inaccessible pages stand for the hole, so that nothing else can be mapped into it.
    pair.peer.run([](Endpoint& end) {
      const std::span<uint8_t> bytes = end.memory.bytes();
      ASSERT_EQ(mmap(bytes.data(), bytes.size(), PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0),
                bytes.data());
    });
    const ibv_wc_status status =
        pair.local.qp.execute({opcode, {pair.local.memory.sge(0, is_atomic(opcode) ? 8 : 9000)}, pair.remote});
    EXPECT_NE(status, IBV_WC_RETRY_EXC_ERR);
    pair.peer.run([](Endpoint& end) { end.memory.deregister(); });
  }
}

TEST(Protection, SetWhileRegisteredOutlastsDeregistration) {
  const Endpoint end;
  const Pages pages(kSpan);
  fill(pages.bytes(), 1);
  auto mr = register_memory(end.pd.get(), pages.bytes());
  must(mprotect(pages.data() + kPage, kPage, PROT_NONE), "mprotect");
  mr.reset();
  const Output scratch;
  EXPECT_EQ(write(scratch.descriptor(), pages.data() + kPage, 1), -1);
  must(mprotect(pages.data() + kPage, kPage, PROT_READ), "mprotect");
  EXPECT_TRUE(matches(pages.bytes(), 1));
}

TEST(Residency, UntouchedPagesStayOutOfMemory) {
  Pair pair;
  const Pages pages(256 * kMiB);
  // Not by madvise, since a mapping with settings is not adopted.
  must(prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0), "prctl");
  const std::span<uint8_t> touched = pages.bytes().subspan(100 * kMiB, 3 * kPage);
  fill(touched, 1);
  auto mr = register_memory(pair.local.pd.get(), pages.bytes());
  expect_tier(pages.data());
  EXPECT_EQ(resident_pages(pages.bytes()), 3U);
  pair.peer.run([remote = remote_of(*mr) + 200 * kMiB](Endpoint& end) {
    EXPECT_EQ(end.qp.execute({IBV_WR_RDMA_WRITE, {end.memory.put({0, kPage, 2})}, remote}), IBV_WC_SUCCESS);
  });
  mr.reset();
  EXPECT_EQ(resident_pages(pages.bytes()), 4U);
  EXPECT_TRUE(matches(touched, 1));
  EXPECT_TRUE(matches(pages.bytes().subspan(200 * kMiB, kPage), 2));
}

void limit_file_size(rlim_t bytes) {
  const rlimit limit{bytes, bytes};
  must(setrlimit(RLIMIT_FSIZE, &limit), "setrlimit");
}

TEST(FileSizeLimit, ARegionAboveItStillWorks) {
  Pair pair;
  pair.peer.run([](Endpoint& end) {
    limit_file_size(kMiB);
    end.use_memory(Region(end.pd.get(), 2 * kMiB));
  });
  expect_traffic(pair.local, pair.peer);
}

TEST(FileSizeLimit, TooSmallForTheDeviceIsAnErrorAndNoSignal) {
  const Output output;
  Peer({.output = output.descriptor()}).run([] {
    limit_file_size(kPage);
    EXPECT_THROW(Endpoint(), std::system_error);
  });
  EXPECT_TRUE(output.mentions("ulimit -f"));
}

}  // namespace
}  // namespace softhca::test
