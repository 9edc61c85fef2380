// One SEND, one READ and one WRITE of the whole size, between resident buffers.
#include "figures.h"
#include "jobs.h"
#include "pair.h"

namespace softhca::bench {

void large_message(size_t mebibytes) {
  enum Seed { kStale, kSent, kRead, kWritten };
  Remote& target = shared_array<Remote>(1)[0];
  const auto filled = [&](Seed seed) {
    const Words words = private_words((mebibytes << 20) / sizeof(uint64_t));
    // Faulting small pages in would take most of the run.
    madvise(words.data(), words.size_bytes(), MADV_HUGEPAGE);
    fill(words, seed);
    return words;
  };
  const auto request = [&](const Side& side) {
    const Words buffer = filled(kSent);
    const ibv_mr* region = side.end.register_words(buffer);
    const auto timed = [&](ibv_wr_opcode opcode) {
      side.ranks.meet();
      const double time = microseconds_for([&] { execute(side.qp, opcode, region, buffer, target); });
      side.ranks.meet();
      return time / static_cast<double>(mebibytes);
    };
    report("send_us", timed(IBV_WR_SEND));
    report("read_us", timed(IBV_WR_RDMA_READ));
    verify(buffer, kRead);
    fill(buffer, kWritten);
    report("write_us", timed(IBV_WR_RDMA_WRITE));
  };
  const auto respond = [&](const Side& side) {
    const Words buffer = filled(kStale);
    const ibv_mr* region = side.end.register_words(buffer);
    const auto await_request = [&] {
      side.ranks.meet();
      side.ranks.meet();
    };
    target = remote_of(region);
    receive(side.qp, region, buffer);
    await_request();
    expect(side.end.completion().byte_len == buffer.size_bytes(), "the whole message");
    verify(buffer, kSent);
    fill(buffer, kRead);
    await_request();
    await_request();
    verify(buffer, kWritten);
  };
  run_pair(request, respond);
}

}  // namespace softhca::bench
