// Brings two connected QPs to a known state, and stops.
#include <csignal>

#include "support/endpoint.h"
#include "support/wait.h"

int main() {
  using namespace softhca::test;
  Endpoint end({.depth = 20, .sges = 1, .inline_bytes = 0, .cq_depth = 40});
  QueuePair& other = end.add_qp();
  const Owned<ibv_srq> srq = create_srq(end.pd.get(), 10);
  end.qp.connect(other.address());
  other.connect(end.qp.address());
  for (int i = 0; i < 7; ++i) other.receive({end.memory.sge(0, 8)});
  for (int i = 0; i < 5; ++i) end.qp.post({.sges = {end.memory.sge(8, 8)}});
  for (int i = 0; i < 2; ++i) next_completion(end.send_cq.get());
  return raise(SIGSTOP);
}
