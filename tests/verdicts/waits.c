// Waits that the checker remarks on after 2 s.
#include <stdlib.h>
#include <unistd.h>

#include "harness.h"

static void send_to_no_receive(void) {
  CONNECT(.rnr_retry = 7);
  POST(.opcode = IBV_WR_SEND);
  await_finding("no-receive-posted");
}

CASE(delivered_late) {
  send_to_no_receive();
  post_receive(8);
  finish();
  // With no chance to tidy up.
  _exit(0);
}

CASE(destroyed_while_waiting) { send_to_no_receive(); }

CASE(exits_while_waiting) {
  send_to_no_receive();
  exit(0);
}

CASE(vanishes_while_waiting) {
  send_to_no_receive();
  _exit(0);
}

CASE(waits_for_ever) {
  send_to_no_receive();
  pause();
}

CASE(nobody_can_acknowledge) {
  CONNECT();
  ibv_req_notify_cq(end.cq, 0);
  POST();
  ibv_get_cq_event(end.channel, &(struct ibv_cq*){NULL}, &(void*){NULL});
  ibv_destroy_qp(end.qp);
  ibv_destroy_cq(end.cq);
}
