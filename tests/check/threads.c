#include <pthread.h>
#include <softhca/testing.h>
#include <stdlib.h>

#include "harness.h"

static struct ibv_qp* extended_qp(struct ibv_pd* pd) {
  struct ibv_qp_init_attr_ex init = {.send_cq = end.cq,
                                     .recv_cq = end.cq,
                                     .cap = {8, 0, 1},
                                     .qp_type = IBV_QPT_RC,
                                     .comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
                                     .pd = pd,
                                     .send_ops_flags = IBV_QP_EX_WITH_RDMA_WRITE};
  struct ibv_qp* qp = ibv_create_qp_ex(end.context, &init);
  require(qp != NULL, "ibv_create_qp_ex");
  return qp;
}

static void* post_nothing(void* qp) {
  ibv_wr_start(ibv_qp_to_qp_ex(qp));  // <- the second thread is here
  ibv_wr_abort(ibv_qp_to_qp_ex(qp));
  return NULL;
}

static void post_from_two_threads(struct ibv_qp* first, struct ibv_qp* second) {
  pthread_t thread = 0;
  ibv_wr_start(ibv_qp_to_qp_ex(first));
  if (!bug) ibv_wr_abort(ibv_qp_to_qp_ex(first));
  pthread_create(&thread, NULL, post_nothing, second);
  pthread_join(thread, NULL);
  if (bug) ibv_wr_abort(ibv_qp_to_qp_ex(first));
}

// error thread-violation: enters QP 0x40 while another is in it, and MLX5_SINGLE_THREADED=1
// options: --adapter mlx5
// variable: MLX5_SINGLE_THREADED=1
// status: -6
CASE(single_threaded) {
  end.cq = ibv_create_cq(end.context, 64, NULL, NULL, 0);
  end.qp = extended_qp(end.pd);  // <- created here
  post_from_two_threads(end.qp, end.qp);
}

// error thread-violation: posts to QP 0x41 while another is posting in the same thread domain
CASE(two_threads_in_a_domain) {
  end.cq = ibv_create_cq(end.context, 64, NULL, NULL, 0);
  struct ibv_td* td = ibv_alloc_td(end.context, &(struct ibv_td_init_attr){0});
  struct ibv_pd* pd = ibv_alloc_parent_domain(end.context, &(struct ibv_parent_domain_init_attr){.pd = end.pd, .td = td});
  struct ibv_qp* first = extended_qp(pd);
  struct ibv_qp* second = extended_qp(pd);  // <- created here
  post_from_two_threads(first, second);
  require((ibv_destroy_qp(first) | ibv_destroy_qp(second)) == 0 && ibv_dealloc_pd(pd) == 0 && ibv_dealloc_td(td) == 0,
          "destroying");
}

// With the bug it goes on until the threads have met.
static void* ring_often(void* qp) {
  struct ibv_send_wr request = {.opcode = IBV_WR_RDMA_WRITE, .send_flags = IBV_SEND_SIGNALED};
  struct ibv_send_wr* bad = NULL;
  struct ibv_wc completion;
  for (int i = 0; bug ? i % 64 != 0 || softhca_findings("shared-doorbell") == 0 : i < 20000; ++i) {
    ibv_post_send(qp, &request, &bad);  // <- posted here
    ibv_poll_cq(((struct ibv_qp*)qp)->send_cq, 1, &completion);
  }
  return NULL;
}

// warning shared-doorbell: had to wait for the lock of doorbell register .* MLX5_TOTAL_UUARS \(now 4\) and MLX5_NUM_LOW_LAT_UUARS \(now 0\)
// options: --adapter mlx5
// waits: for its finding
CASE(contended_register) {
  setenv("MLX5_TOTAL_UUARS", bug ? "4" : "16", 1);
  setenv("MLX5_NUM_LOW_LAT_UUARS", bug ? "0" : "8", 1);
  const struct End usual = end;
  end.context = ibv_open_device(end.context->device);
  end.pd = ibv_alloc_pd(end.context);
  end.channel = NULL;
  struct ibv_qp* qps[5];
  for (int i = 0; i < 5; ++i) {
    CREATE();
    CONNECT();
    qps[i] = end.qp;
  }
  pthread_t thread = 0;
  pthread_create(&thread, NULL, ring_often, qps[0]);
  ring_often(qps[4]);
  pthread_join(thread, NULL);
  end = usual;
}
