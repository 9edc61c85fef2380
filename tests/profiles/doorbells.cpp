// Who takes a doorbell's lock, and what is written there. The worked values cover which QP gets which register.
#include <sys/resource.h>
#include <sys/wait.h>

#include <csignal>
#include <thread>

#include "profiles/harness.h"
#include "support/descriptor.h"

namespace softhca::test {
namespace {

// BlueFlame posts, plain doorbells, and locks taken.
using Counts = std::array<uint64_t, 3>;

Counts counts_of(const QueuePair& qp) {
  const DoorbellUse use = doorbells_in_use().at(qp.get()->qp_num);
  return {use.blueflame_posts, use.plain_doorbells, use.locks};
}

QueuePair& add_loop(Endpoint& end) {
  QueuePair& qp = end.add_qp();
  join(qp, address_of(qp));
  return qp;
}

// Makes one inline post, one that is not inline, one list of two and one receive, on the context's nth QP.
auto post_each_kind(int nth) {
  return [=] {
    Loopback end;
    for (int made = 1; made < nth; ++made) add_loop(end);
    const QueuePair& qp = nth == 1 ? end.qp : end.qps.back();
    qp.post(end.write(0, IBV_SEND_INLINE));
    qp.post(end.write());
    Request write = end.write();
    std::array list{qp.work_request(write), qp.work_request(write)};
    list[0].next = &list[1];
    ibv_send_wr* bad = nullptr;
    EXPECT_EQ(ibv_post_send(qp.get(), list.data(), &bad), 0);
    qp.receive({});
    return counts_of(qp);
  };
}

TEST(Doorbells, OnlyASharedRegisterIsLockedAndForEveryKindOfWrite) {
  for (const char* name : {"mlx5", "mlx5 --set uar_mode=static"}) {
    EXPECT_EQ(on(name, post_each_kind(4)), (Counts{2, 1, 0}));
    EXPECT_EQ(on(name, post_each_kind(5)), (Counts{2, 1, 3}));
  }
}

TEST(Doorbells, TheVariablesChangeWhatIsWrittenAndLocked) {
  EXPECT_EQ(on("mlx5", post_each_kind(5), {"MLX5_POST_SEND_PREFER_BF=0"}), (Counts{1, 2, 3}));
  EXPECT_EQ(on("mlx5", post_each_kind(5), {"MLX5_SINGLE_THREADED=1"}), (Counts{2, 1, 0}));
  EXPECT_EQ(on("mlx5", post_each_kind(5), {"MLX5_NUM_LOW_LAT_UUARS=6"}), (Counts{2, 1, 0}));
  EXPECT_EQ(on("mlx5", post_each_kind(5), {"MLX5_SHUT_UP_BF=1"}), (Counts{0, 3, 0}));
  EXPECT_EQ(on("mlx5 --set uar_mode=static", post_each_kind(5), {"MLX5_SHUT_UP_BF=1"}), (Counts{0, 3, 3}));
}

TEST(Doorbells, RegisterZeroHasNoLockAndNoBlueFlame) {
  EXPECT_EQ(on("mlx5 --set uar_mode=static", post_each_kind(2), {"MLX5_TOTAL_UUARS=2", "MLX5_NUM_LOW_LAT_UUARS=1"}),
            (Counts{0, 3, 0}));
}

TEST(Doorbells, Mlx4LocksOnlyForACopyAndIgnoresTheVariables) {
  EXPECT_EQ(on("mlx4", post_each_kind(1), {"MLX5_SHUT_UP_BF=1", "MLX5_TOTAL_UUARS=4"}), (Counts{1, 2, 1}));
}

TEST(Doorbells, TheQpsOfAThreadDomainShareItsRegisterWithNoLock) {
  on("mlx5", [] {
    Loopback end;
    for (int made = 1; made < 4; ++made) add_loop(end);
    ibv_td_init_attr td_init{};
    const auto domain = own(ibv_alloc_td(end.context.get(), &td_init), "ibv_alloc_td");
    ibv_parent_domain_init_attr parent_init{.pd = end.pd.get(), .td = domain.get()};
    const auto parent = own(ibv_alloc_parent_domain(end.context.get(), &parent_init), "ibv_alloc_parent_domain");
    std::array qps{QueuePair(parent.get(), end.qp_init_attr()), QueuePair(parent.get(), end.qp_init_attr())};
    for (QueuePair& qp : qps) {
      join(qp, address_of(qp));
      EXPECT_EQ(qp.execute(end.write()), IBV_WC_SUCCESS);
      EXPECT_EQ(counts_of(qp), (Counts{1, 0, 0}));
    }
    const auto uses = doorbells_in_use();
    EXPECT_EQ(uses.at(qps[0].get()->qp_num).kind, "thread-domain");
    EXPECT_EQ(uses.at(qps[0].get()->qp_num).name, uses.at(qps[1].get()->qp_num).name);
  });
}

// A second thread polls while the first is between ibv_start_poll and ibv_end_poll.
void poll_from_two_threads() {
  const Loopback end;
  ibv_cq_init_attr_ex cq_init{.cqe = 15};
  ibv_cq_ex* polled = ibv_create_cq_ex(end.context.get(), &cq_init);
  const auto cq = own(ibv_cq_ex_to_cq(polled), "ibv_create_cq_ex");
  ibv_qp_init_attr init = end.qp_init_attr();
  init.send_cq = cq.get();
  QueuePair qp(end.pd.get(), init);
  join(qp, address_of(qp));
  // One thread at a time is within the promise.
  std::thread([&] { EXPECT_EQ(qp.execute(end.write()), IBV_WC_SUCCESS); }).join();

  qp.post(end.write());
  ibv_poll_cq_attr poll{};
  ASSERT_TRUE(eventually([&] { return ibv_start_poll(polled, &poll) == 0; }));
  const rlimit no_core{};
  setrlimit(RLIMIT_CORE, &no_core);
  std::puts("two threads");
  std::fflush(stdout);
  std::thread([&] { poll_one(cq.get()); }).join();
  ibv_end_poll(polled);
}

TEST(Doorbells, SingleThreadedAbortsWhenItCatchesTwoThreadsInAQueue) {
  const Descriptor output(memfd_create("output", MFD_CLOEXEC), "memfd_create");
  Launch launch = launch_on("mlx5", {"MLX5_SINGLE_THREADED=1"});
  launch.output = output.get();
  Peer peer(launch);
  ASSERT_THROW(peer.run([] { poll_from_two_threads(); }), std::runtime_error);
  siginfo_t end{};
  ASSERT_EQ(waitid(P_PID, peer.pid(), &end, WEXITED | WNOWAIT), 0);
  EXPECT_EQ(end.si_status, SIGABRT);
  peer.kill();

  std::string said(kPage, '\0');
  ASSERT_GT(pread(output.get(), said.data(), said.size(), 0), 0);
  EXPECT_TRUE(said.starts_with("two threads\nsofthca: ")) << said.c_str();
  EXPECT_NE(said.find("MLX5_SINGLE_THREADED"), std::string::npos) << said.c_str();
}

TEST(Threads, QpsOnOneRegisterContendForIt) {
  const auto contend = [] {
    Endpoint end(kSmall);
    ibv_qp_init_attr init = end.qp_init_attr();
    QueuePair one(end.pd.get(), init);
    init.send_cq = end.recv_cq.get();
    QueuePair other(end.pd.get(), init);
    const auto post = [](const std::stop_token& stop, QueuePair* qp) {
      join(*qp, address_of(*qp));
      while (!stop.stop_requested()) ASSERT_EQ(qp->execute({IBV_WR_RDMA_WRITE}), IBV_WC_SUCCESS);
    };
    const std::array threads{std::jthread(post, &one), std::jthread(post, &other)};
    EXPECT_TRUE(eventually([&] {
      const auto uses = doorbells_in_use();
      return uses.at(one.get()->qp_num).contended + uses.at(other.get()->qp_num).contended > 0;
    }));
  };
  // These leave one register for all QPs.
  on("mlx5 --set uar_mode=static", contend, {"MLX5_TOTAL_UUARS=2", "MLX5_NUM_LOW_LAT_UUARS=0"});
}

}  // namespace
}  // namespace softhca::test
