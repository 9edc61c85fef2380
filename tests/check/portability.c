#include "harness.h"

// warning not-portable: was asked for a max_inline_data of 0. It fits only because mlx5_0 granted \d+
// options: --adapter mlx5
CASE(inline_slack) {
  CREATE(.inline_bytes = bug ? 0 : 8);  // <- the QP was created here
  CONNECT();
  POST(.is_inline = true);  // <- posted here
  finish();
}

// warning not-portable: The path of QP 0x40 has a LID and no GRH
CASE(no_grh) {
  CONNECT(.no_grh = bug);  // <- given here
  POST();
  finish();
}

// warning not-portable: puts its data in a region without IBV_ACCESS_REMOTE_WRITE
CASE(read_sink_without_remote_write) {
  offer(end.pd, end.buffer, kBufferBytes, bug ? IBV_ACCESS_LOCAL_WRITE : kAllAccess);  // <- the region was registered here
  CONNECT();
  POST(.opcode = IBV_WR_RDMA_READ);  // <- posted here
  finish();
}
PEER(read_sink_without_remote_write) { CONNECT(); }
