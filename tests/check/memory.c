#include <malloc.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "harness.h"

// error buffer-reused: The 4000 bytes at 0x\w+ that this RDMA_WRITE \(wr_id 1, QP 0x\w+\) sends changed after the post
CASE(changed_before_its_completion) {
  CONNECT();
  POST(.length = 4000);  // <- posted here
  if (bug) end.buffer[3999] = 1;
  finish();  // <- it had changed by
  end.buffer[3999] = 2;
}
PEER(changed_before_its_completion) { CONNECT(); }

// error buffer-reused: wr_id 1,
CASE(unsignalled_and_reused) {
  CREATE(.inline_bytes = 8);
  CONNECT();
  POST(.unsignalled = true, .is_inline = !bug);  // <- posted here
  end.buffer[0] = 1;
  POST();
  finish();
}
PEER(unsignalled_and_reused) { CONNECT(); }

// error buffer-reused: this SEND
CASE(changed_before_the_answer) {
  CONNECT(.rnr_retry = 7);
  post_receive(8);
  POST(.opcode = IBV_WR_SEND, .unsignalled = true);  // <- posted here
  if (bug) end.buffer[0] = 1;
  finish();  // <- it had changed by
  end.buffer[0] = 2;
  POST();
  finish();
}
PEER(changed_before_the_answer) {
  CONNECT(.rnr_retry = 7);
  post_receive(8);
  struct ibv_wc completion;
  while (ibv_poll_cq(end.cq, 1, &completion) == 0) {
  }
  POST(.opcode = IBV_WR_SEND);
  while (ibv_poll_cq(end.cq, 1, &completion) == 0) {
  }
}

// error buffer-reused: this RDMA_WRITE
CASE(changed_without_the_peers_write) {
  CONNECT();
  POST();  // <- posted here
  meet();
  meet();
  end.buffer[0] = 1;
  finish();
}
PEER(changed_without_the_peers_write) {
  CONNECT();
  meet();
  if (!bug) POST(.unsignalled = true);
  meet();
}

// error buffer-reused: this SEND
CASE(changed_by_the_program_not_the_adapter) {
  char* const shared = end.buffer + kBufferBytes / 2;
  shared[100] = 1;
  CONNECT();
  post_receive(200);
  POST(.opcode = IBV_WR_SEND, .local = bug ? end.buffer : shared + 50, .length = 200);  // <- posted here
  end.buffer[0] = 1;
  finish();
  finish();
}

static void map_over(void* address) {
  require(mmap(address, kBufferBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) == address,
          "mmap");
}

static void register_afresh(void) { offer(end.pd, end.buffer, kBufferBytes, kAllAccess); }

// error stale-registration: uses the region at 0x\w+, whose pages from 0x\w+ to 0x\w+ have been unmapped or replaced
CASE(source_replaced) {
  register_afresh();  // <- the region was registered here
  CONNECT();
  map_over(end.buffer);  // <- the pages went here
  if (!bug) register_afresh();
  POST();  // <- posted here
  finish();
}
PEER(source_replaced) { CONNECT(); }

// error stale-registration: uses the peer's region
// options: --adopt never
CASE(target_unmapped) {
  CONNECT();
  meet();
  POST(.remote = end.peer.buffer + (bug ? 4096 : 0));  // <- posted here
  finish();
}
PEER(target_unmapped) {
  register_afresh();  // <- the peer's region was registered here
  CONNECT();
  munmap(end.buffer + 4096, 4096);  // <- the pages went here
  meet();
}

// error stale-registration: This receive \(wr_id 77
CASE(receive_discarded) {
  CONNECT();
  madvise(end.buffer, kBufferBytes, MADV_DONTNEED);  // <- the pages went here
  if (!bug) register_afresh();
  post_receive(8);  // <- posted here
}

// error stale-registration: uses the peer's region
// needs: glibc's allocator
CASE(target_freed) {
  CONNECT();
  meet();
  POST();  // <- posted here
  finish();
}
PEER(target_freed) {
  enum { kLarge = 1 << 20 };
  char* block = malloc(kLarge);
  offer(end.pd, block, kLarge, kAllAccess);
  CONNECT();
  if (bug) free(block);  // <- the pages went here
  meet();
}
