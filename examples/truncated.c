// A READ whose remote address has passed through a 32-bit variable. Hardware says "remote access error".
//
//   cc -g -o truncated truncated.c -libverbs
//   softhca run --check -- ./truncated [fixed]
#include "loopback.h"

int main(int argc, char** argv) {
  const struct Adapter adapter = open_adapter();
  const struct Loop loop = open_loop(adapter.pd, 8, 4, 4);

  const uint64_t address = (uintptr_t)loop.page->addr;
  struct ibv_sge sink = message_source(&loop);
  struct ibv_send_wr read = {
      .sg_list = &sink, .num_sge = 1, .opcode = IBV_WR_RDMA_READ, .send_flags = IBV_SEND_SIGNALED};
  read.wr.rdma.remote_addr = is_fixed(argc, argv) ? address : (uint32_t)address;
  read.wr.rdma.rkey = loop.page->rkey;
  struct ibv_send_wr* refused = NULL;
  check(ibv_post_send(loop.qp, &read, &refused), "ibv_post_send");
  await_completion(&loop);

  close_loop(&loop);
  close_adapter(adapter);
  return 0;
}
