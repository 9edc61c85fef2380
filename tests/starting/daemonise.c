// Sets up as a server does, becomes a daemon, and once its parent has gone writes to itself through what it inherited.
// usage: daemonise [daemon|fork|overrun]
#define _GNU_SOURCE
#include <errno.h>
#include <infiniband/verbs.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

static void need(int holds, const char* step) {
  if (holds) return;
  printf("%s: %s\n", step, strerror(errno));
  exit(1);
}

static void connect_to_itself(struct ibv_qp* qp, uint16_t lid) {
  struct ibv_qp_attr to = {.qp_state = IBV_QPS_INIT,
                           .port_num = 1,
                           .qp_access_flags = IBV_ACCESS_REMOTE_WRITE,
                           .path_mtu = IBV_MTU_1024,
                           .dest_qp_num = qp->qp_num,
                           .ah_attr = {.dlid = lid, .port_num = 1},
                           .timeout = 14};
  need(ibv_modify_qp(qp, &to, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS) == 0, "INIT");
  to.qp_state = IBV_QPS_RTR;
  const int ready = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC;
  need(ibv_modify_qp(qp, &to, IBV_QP_STATE | ready | IBV_QP_MIN_RNR_TIMER) == 0, "RTR");
  to.qp_state = IBV_QPS_RTS;
  const int sending = IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC;
  need(ibv_modify_qp(qp, &to, IBV_QP_STATE | sending) == 0, "RTS");
}

// With `waits`, the parent stays for the child's status, as a launcher's verdict needs.
static void leave_parent(int waits) {
  if (waits) {
    int status = 0;
    if (fork() != 0) exit(wait(&status) > 0 && WIFEXITED(status) ? WEXITSTATUS(status) : 1);
    return;
  }
  const pid_t parent = getpid();
  need(daemon(0, 1) == 0, "daemon");
  while (getppid() == parent) sched_yield();
}

int main(int argc, char** argv) {
  const char* mode = argc > 1 ? argv[1] : "daemon";
  struct ibv_device** devices = ibv_get_device_list(NULL);
  struct ibv_context* context = ibv_open_device(devices[0]);
  ibv_free_device_list(devices);
  struct ibv_pd* pd = ibv_alloc_pd(context);
  struct ibv_comp_channel* channel = ibv_create_comp_channel(context);
  struct ibv_cq* cq = ibv_create_cq(context, 4, NULL, channel, 0);
  struct ibv_port_attr port;
  need(ibv_query_port(context, 1, &port) == 0 && ibv_req_notify_cq(cq, 0) == 0, "setting up");
  leave_parent(strcmp(mode, "daemon") != 0);

  static char words[2][8] = {"arrived", "lost"};
  struct ibv_mr* mr = ibv_reg_mr(pd, words, sizeof words, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE);
  need(mr != NULL, "ibv_reg_mr");
  struct ibv_qp_init_attr init = {.send_cq = cq, .recv_cq = cq, .cap = {1, 1, 1, 1}, .qp_type = IBV_QPT_RC};
  struct ibv_qp* qp = ibv_create_qp(pd, &init);
  need(qp != NULL, "ibv_create_qp");
  connect_to_itself(qp, port.lid);

  struct ibv_sge sge = {(uintptr_t)words[0], sizeof words[0], mr->lkey};
  struct ibv_send_wr request = {.sg_list = &sge, .num_sge = 1, .send_flags = IBV_SEND_SIGNALED};
  request.opcode = IBV_WR_RDMA_WRITE;
  request.wr.rdma.remote_addr = (uintptr_t)words[1] + (strcmp(mode, "overrun") == 0);
  request.wr.rdma.rkey = mr->rkey;
  struct ibv_send_wr* refused = NULL;
  need(ibv_post_send(qp, &request, &refused) == 0, "ibv_post_send");
  void* user = NULL;
  struct ibv_wc completion;
  need(ibv_get_cq_event(channel, &cq, &user) == 0 && ibv_poll_cq(cq, 1, &completion) == 1, "waiting");
  ibv_ack_cq_events(cq, 1);
  need(!ibv_destroy_qp(qp) && !ibv_dereg_mr(mr) && !ibv_destroy_cq(cq) && !ibv_destroy_comp_channel(channel) &&
           !ibv_dealloc_pd(pd) && !ibv_close_device(context),
       "cleaning up");
  puts(words[1]);
}
