// Pages that something besides a region has a claim on.

#include <dlfcn.h>
#include <linux/io_uring.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <sys/wait.h>

#include <csignal>

#include "invariants/tools.h"
#include "support/process.h"

namespace softhca::test {
namespace {

TEST(OddPages, ThoseThatTheKernelHasPinnedStayInPlace) {
  Peer(Shape{}).run([](Endpoint& end) {
    const Pages pages(4 * kPage);
    io_uring_params parameters{};
    const iovec buffer{pages.data(), pages.size()};
    const long ring = syscall(SYS_io_uring_setup, 1, &parameters);
    // A container may refuse io_uring, and nothing is pinned then.
    const bool pinned = syscall(SYS_io_uring_register, ring, IORING_REGISTER_BUFFERS, &buffer, 1) == 0;
    const auto mr = register_memory(end.pd.get(), pages.bytes());
    EXPECT_EQ(is_adopted(pages.data()), intended_tier() == 1 && !pinned);
  });
}

// As under a registration cache. Whatever is allocated during the fork then lies in adopted pages.
TEST(OddPages, AHeapWithinARegionDoesNotSpoilAFork) {
  Peer(Shape{}).run([](Endpoint& end) {
    constexpr size_t kSize = 100'000;
    std::vector<std::vector<uint8_t>> fillers;
    fillers.reserve(20'000);
    auto freed = std::make_unique<std::vector<uint8_t>>(kSize);
    const std::vector<uint8_t> fence(5000);
    const auto inside = reinterpret_cast<uintptr_t>(freed->data()) + 2 * kPage;
    const auto stale = register_memory(end.pd.get(), *freed);
    freed.reset();
    for (size_t size = 24; size < 300; size += 16) {
      for (int i = 0; i < 1000 && reinterpret_cast<uintptr_t>(fillers.emplace_back(size).data()) - inside > kSize;) ++i;
    }
    fill(end.memory.bytes(), 1);
    const pid_t child = fork();
    if (child == 0) _exit(raise(SIGSTOP) == 0 && matches(end.memory.bytes(), 1) ? 0 : 1);
    int status = -1;
    waitpid(child, &status, WUNTRACED);
    fill(end.memory.bytes(), 2);
    kill(child, SIGCONT);
    waitpid(child, &status, 0);
    EXPECT_EQ(status, 0);
  });
}

TEST(OddPages, ReadOnlyOnesAreGivenBackWhole) {
  Peer(Shape{}).run([](Endpoint& end) {
    const Pages pages(4 * kPage);
    fill(pages.bytes(), 1);
    auto mr = register_memory(end.pd.get(), pages.bytes());
    must(mprotect(pages.data(), pages.size(), PROT_READ), "mprotect");
    const IdleThread idle;
    mr.reset();
    EXPECT_TRUE(matches(pages.bytes(), 1));
    must(madvise(pages.data(), pages.size(), MADV_DONTNEED), "madvise");
    EXPECT_TRUE(all_zero(pages.bytes()));
  });
}

// No hook sees a system call that the program makes with an instruction of its own.
// On tiers 1 and 3 the requester itself copies from its buffer, and faults.
TEST(UnmappedSource, FailsTheRequesterAloneIfNoHookSawIt) {
  Pair pair;
  Pages pages(kPage);
  const auto mr = register_memory(pair.local.pd.get(), pages.bytes());
  const auto unhooked = reinterpret_cast<decltype(&syscall)>(dlsym(dlopen("libc.so.6", RTLD_NOW), "syscall"));
  ASSERT_EQ(unhooked(SYS_munmap, pages.release(), kPage), 0);
  EXPECT_EQ(pair.local.qp.execute({IBV_WR_RDMA_WRITE, {sge_of(*mr, 0, kPage)}, pair.remote}), IBV_WC_LOC_PROT_ERR);
  EXPECT_EQ(pair.peer.run([](Endpoint& end) { return end.qp.state(); }), IBV_QPS_RTS);
}

TEST(Reregistration, OfTheSameBytesIsChargedOnce) {
  Peer(Shape{}, {{"SOFTHCA_MEMLOCK=1M"}}).run([](Endpoint& end) {
    const Pages pages(600 * kKiB);
    const auto mr = register_memory(end.pd.get(), pages.bytes());
    EXPECT_EQ(ibv_rereg_mr(mr.get(), IBV_REREG_MR_CHANGE_ACCESS, nullptr, nullptr, 0, IBV_ACCESS_LOCAL_WRITE), 0);
    EXPECT_EQ(refusal(ibv_reg_mr(end.pd.get(), pages.data(), pages.size(), 0)), ENOMEM);
  });
}

}  // namespace
}  // namespace softhca::test
