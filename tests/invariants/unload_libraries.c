// Loads libibverbs and librdmacm as plugins, and unloads them while a SEND is being retried. The last is left under
// way.
#include <dlfcn.h>
#include <infiniband/verbs.h>
#include <rdma/rdma_cma.h>
#include <stdio.h>
#include <stdlib.h>

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/lsan_interface.h>
#else
#define __lsan_disable()
#define __lsan_enable()
#endif

#define CALL(library, function, ...) ((__typeof__(&(function)))dlsym(library, #function))(__VA_ARGS__)
#define NEED(condition) need(condition, #condition)

static void need(int holds, const char* condition) {
  if (holds) return;
  (void)fprintf(stderr, "unload_libraries: not so: %s\n", condition);
  _Exit(1);
}

static void* load(const char* name) {
  void* library = dlopen(name, RTLD_NOW);
  NEED(library != NULL);
  return library;
}

static struct ibv_qp* connect_to_itself(void* verbs, struct ibv_pd* pd, struct ibv_cq* cq) {
  struct ibv_qp_init_attr init = {.send_cq = cq, .recv_cq = cq, .cap = {1, 1, 1, 1, 0}, .qp_type = IBV_QPT_RC};
  struct ibv_qp* qp = CALL(verbs, ibv_create_qp, pd, &init);
  NEED(qp != NULL);
  struct ibv_qp_attr attr = {.path_mtu = IBV_MTU_1024,
                             .dest_qp_num = qp->qp_num,
                             .ah_attr = {.is_global = 1, .port_num = 1},
                             .min_rnr_timer = 1,
                             .port_num = 1,
                             .timeout = 14,
                             .rnr_retry = 7};
  struct ibv_port_attr port = {0};
  NEED(CALL(verbs, ibv_query_port, pd->context, 1, (struct _compat_ibv_port_attr*)&port) == 0);
  NEED(CALL(verbs, ibv_query_gid, pd->context, 1, 0, &attr.ah_attr.grh.dgid) == 0);
  attr.ah_attr.dlid = port.lid;
  const int steps[] = {
      IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS,
      IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER,
      IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_TIMEOUT};
  for (int step = 0; step < 3; ++step) {
    attr.qp_state = (enum ibv_qp_state)(IBV_QPS_INIT + step);
    NEED(CALL(verbs, ibv_modify_qp, qp, &attr, IBV_QP_STATE | steps[step]) == 0);
  }
  return qp;
}

static void use_connection_manager(void) {
  void* cm = load("librdmacm.so.1");
  // librdmacm never frees the tables that it makes on first use, so each unloading loses them.
  __lsan_disable();
  struct rdma_event_channel* channel = CALL(cm, rdma_create_event_channel, );
  struct rdma_cm_id* id = NULL;
  NEED(channel != NULL && CALL(cm, rdma_create_id, channel, &id, NULL, RDMA_PS_TCP) == 0);
  __lsan_enable();
  NEED(CALL(cm, rdma_destroy_id, id) == 0);
  CALL(cm, rdma_destroy_event_channel, channel);
  NEED(dlclose(cm) == 0);
}

static void send_across_an_unloading(uint64_t message, int is_received) {
  static uint64_t words[2];
  void* verbs = load("libibverbs.so.1");
  struct ibv_device** devices = CALL(verbs, ibv_get_device_list, NULL);
  NEED(devices != NULL && devices[0] != NULL);
  struct ibv_context* context = CALL(verbs, ibv_open_device, devices[0]);
  CALL(verbs, ibv_free_device_list, devices);
  NEED(context != NULL);
  struct ibv_pd* pd = CALL(verbs, ibv_alloc_pd, context);
  struct ibv_cq* cq = CALL(verbs, ibv_create_cq, context, 2, NULL, NULL, 0);
  NEED(pd != NULL && cq != NULL);
  struct ibv_mr* mr = CALL(verbs, ibv_reg_mr, pd, words, sizeof words, IBV_ACCESS_LOCAL_WRITE);
  NEED(mr != NULL);
  struct ibv_qp* qp = connect_to_itself(verbs, pd, cq);

  words[0] = message;
  struct ibv_sge sge = {(uintptr_t)&words[0], sizeof message, mr->lkey};
  struct ibv_send_wr send = {.sg_list = &sge, .num_sge = 1, .opcode = IBV_WR_SEND};
  struct ibv_send_wr* bad_send = NULL;
  NEED(ibv_post_send(qp, &send, &bad_send) == 0);
  NEED(dlclose(verbs) == 0);
  if (!is_received) return;

  sge.addr = (uintptr_t)&words[1];
  struct ibv_recv_wr receive = {.sg_list = &sge, .num_sge = 1};
  struct ibv_recv_wr* bad_receive = NULL;
  NEED(ibv_post_recv(qp, &receive, &bad_receive) == 0);
  struct ibv_wc completion;
  while (ibv_poll_cq(cq, 1, &completion) == 0) continue;
  NEED(completion.status == IBV_WC_SUCCESS && words[1] == message);
  verbs = load("libibverbs.so.1");
  NEED(CALL(verbs, ibv_close_device, context) == 0);
  NEED(dlclose(verbs) == 0);
}

int main(void) {
  for (uint64_t message = 1; message <= 3; ++message) {
    send_across_an_unloading(message, 1);
    use_connection_manager();
  }
  send_across_an_unloading(4, 0);
  return 0;
}
