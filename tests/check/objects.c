#include <sys/mman.h>

#include "harness.h"

// error use-after-destroy: ibv_post_send is given QP 0x40, which has been destroyed
// undefined: without the checker
CASE(post_to_a_destroyed_qp) {
  CREATE();  // <- created here
  CONNECT();
  if (bug) ibv_destroy_qp(end.qp);  // <- destroyed here
  POST();                           // <- used here
  if (bug) end.qp = NULL;
}

// error use-after-destroy: ibv_dereg_mr is given region 0x
// undefined: without the checker
CASE(deregistered_twice) {
  struct ibv_mr* mr = end.mr;
  withdraw();                 // <- destroyed here
  if (bug) ibv_dereg_mr(mr);  // <- used here
}

// error use-after-destroy: ibv_post_send is given address handle
// undefined: without the checker
CASE(destroyed_address_handle) {
  CREATE(.type = IBV_QPT_UD);
  CONNECT();
  post_receive(48);
  if (bug) ibv_destroy_ah(end.ah);  // <- destroyed here
  POST(.opcode = IBV_WR_SEND);      // <- used here
  if (bug) end.ah = NULL;
}

// error use-after-destroy: ibv_create_qp is given CQ
// undefined: without the checker
CASE(qp_on_a_destroyed_cq) {
  struct ibv_cq* cq = ibv_create_cq(end.context, 8, NULL, NULL, 0);  // <- created here
  end.cq = bug && ibv_destroy_cq(cq) == 0 ? NULL : cq;               // <- destroyed here
  struct ibv_qp_init_attr init = {.send_cq = cq, .recv_cq = cq, .qp_type = IBV_QPT_RC};
  end.qp = ibv_create_qp(end.pd, &init);  // <- used here
}

// error use-after-destroy: ibv_query_gid is given the context of softhca0
// undefined: without the checker
CASE(closed_device) {
  struct ibv_context* context = ibv_open_device(end.context->device);  // <- created here
  if (bug) ibv_close_device(context);                                  // <- destroyed here
  ibv_query_gid(context, 1, 0, &end.peer.gid);                         // <- used here
  if (!bug) ibv_close_device(context);
}

// warning leak: softhca0 is closed with 3 objects still on it: 2 CQs, 1 PD
CASE(objects_left) {
  struct ibv_context* context = ibv_open_device(end.context->device);
  struct ibv_pd* pd = ibv_alloc_pd(context);  // <- 1 PD created here
  struct ibv_cq* cqs[] = {ibv_create_cq(context, 1, NULL, NULL, 0), ibv_create_cq(context, 1, NULL, NULL, 0)};
  if (!bug) require((ibv_dealloc_pd(pd) | ibv_destroy_cq(cqs[0]) | ibv_destroy_cq(cqs[1])) == 0, "destroying");
  ibv_close_device(context);  // <- closed here
}

// warning resource-limit: ibv_create_cq fails with ENOMEM: softhca0 is out of CQs \(max_cq\)\. It needs 1, and 2 of 2 are held: 2 by process \d+
// options: --set max_cq=2
CASE(out_of_cqs) {
  meet();
  end.cq = ibv_create_cq(end.context, 1, NULL, NULL, 0);  // <- called here
  show("created", end.cq != NULL);
  meet();
}
PEER(out_of_cqs) {
  struct ibv_cq* second = ibv_create_cq(end.context, 1, NULL, NULL, 0);
  if (bug) end.cq = ibv_create_cq(end.context, 1, NULL, NULL, 0);
  meet();
  meet();
  ibv_destroy_cq(second);
}

static void try_to_register(size_t length) {
  void* pages = mmap(NULL, length, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  struct ibv_mr* mr = ibv_reg_mr(end.pd, pages, length, 0);
  show("registered", mr != NULL && ibv_dereg_mr(mr) == 0);
}

// warning resource-limit: out of entries of its MTT.* held: \d+ by this process.* log_num_mtt
// options: --adapter mlx4 --set log_num_mtt=20
CASE(out_of_mtt) {
  try_to_register((size_t)(bug ? 8 : 1) << 30);  // <- called here
}

// warning resource-limit: the process is out of locked pages \(RLIMIT_MEMLOCK\)\. It needs 16, and 2 of 16 are held.*ulimit -l
// options: --memlock 64K
CASE(out_of_locked_memory) {
  try_to_register(bug ? 65536 : 4096);  // <- called here
}

// warning resource-limit: ibv_create_cq fails with EINVAL on softhca0: the size is not between 1 and max_cqe
CASE(cq_too_large) {
  end.cq = ibv_create_cq(end.context, bug ? 1 << 30 : 1, NULL, NULL, 0);  // <- called here
  show("created", end.cq != NULL);
}
