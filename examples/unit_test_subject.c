#include "unit_test_subject.h"

#include "loopback.h"

struct Sender {
  struct Adapter adapter;
  struct Loop loop;
  int reconnections;
};

struct Sender* sender_open(void) {
  struct Sender* sender = calloc(1, sizeof *sender);
  if (sender == NULL) abort();
  sender->adapter = open_adapter();
  sender->loop = open_loop(sender->adapter.pd, 8, 4, 4);
  return sender;
}

void sender_close(struct Sender* sender) {
  close_loop(&sender->loop);
  close_adapter(sender->adapter);
  free(sender);
}

int sender_send(struct Sender* sender) { return post_send(&sender->loop, IBV_WR_RDMA_WRITE, 0); }

bool sender_is_done(struct Sender* sender) {
  struct ibv_wc completion;
  if (ibv_poll_cq(sender->loop.cq, 1, &completion) != 1) return false;
  if (completion.status == IBV_WC_SUCCESS) return true;
  struct ibv_qp_attr reset = {.qp_state = IBV_QPS_RESET};
  check(ibv_modify_qp(sender->loop.qp, &reset, IBV_QP_STATE), "to RESET");
  connect_to_itself(sender->loop.qp);
  ++sender->reconnections;
  check(sender_send(sender), "ibv_post_send");
  return false;
}

int sender_reconnections(const struct Sender* sender) { return sender->reconnections; }
struct ibv_qp* sender_qp(const struct Sender* sender) {
  return sender->loop.qp;
}
