#pragma once

#include <softhca/testing.h>

#include "support/peer.h"
#include "support/wait.h"

namespace softhca::test {

// A rule, armed for a scope.
class Fault {
 public:
  explicit Fault(const std::string& rule, ibv_qp* qp = nullptr) : number_(softhca_arm(rule.c_str(), qp)) {
    if (number_ < 0) throw std::runtime_error(softhca_error());
  }
  Fault(const Fault&) = delete;
  Fault& operator=(const Fault&) = delete;
  ~Fault() { softhca_clear(number_); }

  long firings() const { return softhca_firings(number_); }

 private:
  int number_;
};

inline Request write_of(const Pair& pair, uint64_t id = 0, size_t length = 8) {
  return {IBV_WR_RDMA_WRITE, {pair.local.memory.put({0, length, 1})}, pair.remote, id};
}

inline void expect_nothing_at(Peer& peer) {
  peer.run([](Endpoint& end) {
    EXPECT_TRUE(end.memory.untouched());
    EXPECT_EQ(end.qp.state(), IBV_QPS_RTS);
    EXPECT_FALSE(readable(end.context->async_fd, kWatch));
  });
}

inline ibv_wc_status write_from(Peer& peer, const Region& target) {
  return peer.run([remote = target.remote()](Endpoint& end) {
    return end.qp.execute({IBV_WR_RDMA_WRITE, {end.memory.sge(0, 8)}, remote});
  });
}

}  // namespace softhca::test
