// Two threads post 8-byte writes, each to its own QP, on mlx5: doorbells shared|dedicated LIST POSTS CORE OTHER_CORE
// Each makes about POSTS requests, LIST to a call. Prints one number: millions of requests a second, over both.
#include <sched.h>

#include <array>
#include <chrono>
#include <latch>
#include <string_view>
#include <thread>

#include "../examples/loopback.h"

namespace softhca::bench {
namespace {

constexpr int kDepth = 64;

// With the MLX5_* variables unset, a context's first 4 QPs have a register each. The next 12 take the shared ones,
// and the 17th joins the 5th.
constexpr int kQps = 17;
constexpr std::array kDedicated{0, 1};
constexpr std::array kShared{4, 16};

void pin_to(long core) {
  cpu_set_t cores{};
  CPU_SET(core, &cores);
  if (sched_setaffinity(0, sizeof cores, &cores) != 0) check(errno, "sched_setaffinity");
}

// A round fills the queue and signals only its last request, so that posting is most of the work.
void post_rounds(const Loop& loop, long list, long rounds) {
  ibv_sge source = message_source(&loop);
  std::array<ibv_send_wr, kDepth> requests{};
  for (int i = 0; i < kDepth; ++i) {
    requests[i] = {.next = (i + 1) % list == 0 || i + 1 == kDepth ? nullptr : &requests[i + 1],
                   .sg_list = &source,
                   .num_sge = 1,
                   .opcode = IBV_WR_RDMA_WRITE};
    requests[i].wr.rdma = {message_target(&loop), loop.page->rkey};
  }
  requests.back().send_flags = IBV_SEND_SIGNALED;
  for (long round = 0; round < rounds; ++round) {
    ibv_send_wr* refused = nullptr;
    for (long i = 0; i < kDepth; i += list) check(ibv_post_send(loop.qp, &requests[i], &refused), "ibv_post_send");
    await_completion(&loop);
  }
}

double measure(const std::array<int, 2>& qps, long list, long rounds, const std::array<long, 2>& cores) {
  const Adapter adapter = open_adapter();
  std::array<Loop, kQps> loops{};
  for (Loop& loop : loops) loop = open_loop(adapter.pd, kDepth, kDepth, 1);

  std::latch pinned(2);
  std::thread other([&] {
    pin_to(cores[1]);
    pinned.arrive_and_wait();
    post_rounds(loops[qps[1]], list, rounds);
  });
  pin_to(cores[0]);
  pinned.arrive_and_wait();
  const auto start = std::chrono::steady_clock::now();
  post_rounds(loops[qps[0]], list, rounds);
  other.join();
  const std::chrono::duration<double, std::micro> taken = std::chrono::steady_clock::now() - start;

  for (const Loop& loop : loops) close_loop(&loop);
  close_adapter(adapter);
  return static_cast<double>(2 * rounds * kDepth) / taken.count();
}

}  // namespace
}  // namespace softhca::bench

int main(int argc, char** argv) {
  using namespace softhca::bench;
  const std::string_view kind = argc == 6 ? argv[1] : "";
  if (kind != "shared" && kind != "dedicated") {
    fputs("usage: doorbells shared|dedicated LIST POSTS CORE OTHER_CORE\n", stderr);
    return 2;
  }
  const long list = parse_number(argv[2], 1, kDepth);
  const long rounds = parse_number(argv[3], kDepth, INT32_MAX) / kDepth;
  const std::array cores{parse_number(argv[4], 0, CPU_SETSIZE - 1), parse_number(argv[5], 0, CPU_SETSIZE - 1)};
  printf("%.3f\n", measure(kind == "shared" ? kShared : kDedicated, list, rounds, cores));
}
