// The set-up that every example needs: the first device, one registered page, and RC QPs connected to themselves.
// It uses libibverbs alone, so the examples run on a real adapter too.
#pragma once

#include <errno.h>
#include <infiniband/verbs.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { kPort = 1, kPageBytes = 4096, kMessageBytes = 8 };

// For the verbs that return an error number. Some drivers return it negated, or just -1.
static inline void check(int error, const char* step) {
  if (error == 0) return;
  fprintf(stderr, "%s: %s\n", step, error == -1 ? "failed" : strerror(abs(error)));
  exit(2);
}

// For the verbs that return NULL. Some drivers leave errno unset.
static inline void check_created(const void* object, const char* step) {
  if (object == NULL) check(errno != 0 ? errno : -1, step);
}

static inline long parse_number(const char* text, long least, long most) {
  char* end = NULL;
  const long number = strtol(text, &end, 10);
  if (end != text && *end == '\0' && number >= least && number <= most) return number;
  fprintf(stderr, "'%s' is not a number from %ld to %ld\n", text, least, most);
  exit(2);
}

struct Adapter {
  struct ibv_context* context;
  struct ibv_pd* pd;
};

static inline struct Adapter open_adapter(void) {
  struct ibv_device** devices = ibv_get_device_list(NULL);
  if (devices == NULL || devices[0] == NULL) check(ENODEV, "ibv_get_device_list");
  struct Adapter adapter = {ibv_open_device(devices[0]), NULL};
  check_created(adapter.context, "ibv_open_device");
  ibv_free_device_list(devices);
  adapter.pd = ibv_alloc_pd(adapter.context);
  check_created(adapter.pd, "ibv_alloc_pd");
  return adapter;
}

static inline void close_adapter(struct Adapter adapter) {
  check(ibv_dealloc_pd(adapter.pd), "ibv_dealloc_pd");
  check(ibv_close_device(adapter.context), "ibv_close_device");
}

// A QP that talks to itself. Both its queues complete to one CQ.
struct Loop {
  struct ibv_mr* page;
  struct ibv_cq* cq;
  struct ibv_qp* qp;
  struct ibv_qp_cap granted;
};

static inline void connect_to_itself(struct ibv_qp* qp) {
  struct ibv_port_attr port;
  check(ibv_query_port(qp->context, kPort, &port), "ibv_query_port");
  struct ibv_qp_attr attr = {.qp_state = IBV_QPS_INIT,
                             .path_mtu = port.active_mtu,
                             .dest_qp_num = qp->qp_num,
                             .qp_access_flags = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ,
                             .ah_attr = {.dlid = port.lid, .port_num = kPort},
                             .max_rd_atomic = 1,
                             .max_dest_rd_atomic = 1,
                             .min_rnr_timer = 12,
                             .port_num = kPort,
                             .timeout = 14,
                             .retry_cnt = 7,
                             .rnr_retry = 7};
  // RoCE needs the GID, and InfiniBand does not mind it.
  attr.ah_attr.is_global = 1;
  attr.ah_attr.grh.hop_limit = 1;
  check(ibv_query_gid(qp->context, kPort, 0, &attr.ah_attr.grh.dgid), "ibv_query_gid");
  check(ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS), "to INIT");
  attr.qp_state = IBV_QPS_RTR;
  check(ibv_modify_qp(qp, &attr,
                      IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                          IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER),
        "to RTR");
  attr.qp_state = IBV_QPS_RTS;
  check(ibv_modify_qp(qp, &attr,
                      IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
                          IBV_QP_MAX_QP_RD_ATOMIC),
        "to RTS");
}

static inline struct Loop open_loop_on(struct ibv_comp_channel* channel, struct ibv_pd* pd, int cq_entries,
                                       uint32_t sends, uint32_t receives) {
  struct Loop loop;
  void* page = aligned_alloc(kPageBytes, kPageBytes);
  check_created(page, "aligned_alloc");
  memset(page, 0, kPageBytes);
  loop.page =
      ibv_reg_mr(pd, page, kPageBytes, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ);
  check_created(loop.page, "ibv_reg_mr");
  loop.cq = ibv_create_cq(pd->context, cq_entries, NULL, channel, 0);
  check_created(loop.cq, "ibv_create_cq");

  struct ibv_qp_init_attr init = {
      .send_cq = loop.cq,
      .recv_cq = loop.cq,
      .cap = {.max_send_wr = sends, .max_recv_wr = receives, .max_send_sge = 1, .max_recv_sge = 1},
      .qp_type = IBV_QPT_RC};
  loop.qp = ibv_create_qp(pd, &init);
  check_created(loop.qp, "ibv_create_qp");
  // ibv_create_qp has replaced the request with the grant.
  loop.granted = init.cap;
  connect_to_itself(loop.qp);
  return loop;
}

static inline struct Loop open_loop(struct ibv_pd* pd, int cq_entries, uint32_t sends, uint32_t receives) {
  return open_loop_on(NULL, pd, cq_entries, sends, receives);
}

static inline void close_loop(const struct Loop* loop) {
  void* page = loop->page->addr;
  check(ibv_destroy_qp(loop->qp), "ibv_destroy_qp");
  check(ibv_destroy_cq(loop->cq), "ibv_destroy_cq");
  check(ibv_dereg_mr(loop->page), "ibv_dereg_mr");
  free(page);
}

// Messages go from the start of the page to its middle.
static inline struct ibv_sge message_source(const struct Loop* loop) {
  const struct ibv_sge source = {(uintptr_t)loop->page->addr, kMessageBytes, loop->page->lkey};
  return source;
}

static inline uintptr_t message_target(const struct Loop* loop) { return (uintptr_t)loop->page->addr + kPageBytes / 2; }

static inline uint64_t* source_word(const struct Loop* loop) { return (uint64_t*)loop->page->addr; }
static inline uint64_t* target_word(const struct Loop* loop) { return (uint64_t*)message_target(loop); }

// For the examples that take the word "fixed".
static inline bool is_fixed(int argc, char** argv) {
  if (argc == 1 || (argc == 2 && strcmp(argv[1], "fixed") == 0)) return argc == 2;
  fprintf(stderr, "usage: %s [fixed]\n", argv[0]);
  exit(2);
}

// Posts one signalled SEND or RDMA WRITE, and returns what ibv_post_send does.
static inline int post_send(const struct Loop* loop, enum ibv_wr_opcode opcode, uint64_t id) {
  struct ibv_sge source = message_source(loop);
  struct ibv_send_wr request = {
      .wr_id = id, .sg_list = &source, .num_sge = 1, .opcode = opcode, .send_flags = IBV_SEND_SIGNALED};
  request.wr.rdma.remote_addr = message_target(loop);
  request.wr.rdma.rkey = loop->page->rkey;
  struct ibv_send_wr* refused = NULL;
  return ibv_post_send(loop->qp, &request, &refused);
}

static inline int post_receive(const struct Loop* loop) {
  struct ibv_sge target = {message_target(loop), kMessageBytes, loop->page->lkey};
  struct ibv_recv_wr request = {.sg_list = &target, .num_sge = 1};
  struct ibv_recv_wr* refused = NULL;
  return ibv_post_recv(loop->qp, &request, &refused);
}

// Waits for a successful completion, and returns its wr_id.
static inline uint64_t await_completion(const struct Loop* loop) {
  struct ibv_wc completion;
  int found = 0;
  while (found == 0) found = ibv_poll_cq(loop->cq, 1, &completion);
  if (found < 0) check(found, "ibv_poll_cq");
  if (completion.status != IBV_WC_SUCCESS) check(-1, ibv_wc_status_str(completion.status));
  return completion.wr_id;
}
