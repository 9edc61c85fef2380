// What the server and the client of the tutorial agree on.
#pragma once

#include <rdma/rdma_cma.h>
#include <rdma/rdma_verbs.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define PORT "7471"
#define BOARD_SIZE 32

// All that a peer needs to reach the board. Between unlike machines, it would be sent in a fixed byte order.
struct Location {
  uint64_t address;
  uint32_t rkey;
};

// Most librdmacm calls fail with -1 or NULL, and leave the cause in errno.
static inline void must(int succeeded, const char* what) {
  if (succeeded) return;
  perror(what);
  exit(1);
}

// Makes an endpoint whose queue pair has room for one request in each direction.
static inline struct rdma_cm_id* make_endpoint(const char* host, int flags) {
  struct rdma_addrinfo hints = {.ai_flags = flags, .ai_port_space = RDMA_PS_TCP};
  struct rdma_addrinfo* address;
  if (rdma_getaddrinfo(host, PORT, &hints, &address) != 0) {
    fprintf(stderr, "cannot find the address of %s\n", host);
    exit(1);
  }
  struct ibv_qp_init_attr queues = {
      .cap = {.max_send_wr = 1, .max_recv_wr = 1, .max_send_sge = 1, .max_recv_sge = 1},
      .sq_sig_all = 1,  // Every request gets a completion.
  };
  struct rdma_cm_id* id;
  must(rdma_create_ep(&id, address, NULL, &queues) == 0, "rdma_create_ep");
  rdma_freeaddrinfo(address);
  return id;
}

// Posting only queues a request. Whether it worked is in its completion, which `next` waits for.
static inline void complete(int (*next)(struct rdma_cm_id*, struct ibv_wc*), struct rdma_cm_id* id, const char* what) {
  struct ibv_wc completion;
  must(next(id, &completion) == 1, what);
  if (completion.status == IBV_WC_SUCCESS) return;
  fprintf(stderr, "%s failed: %s\n", what, ibv_wc_status_str(completion.status));
  exit(1);
}
