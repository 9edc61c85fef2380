// Every verb that makes an object, in a form that itself takes no memory and no descriptor.
#pragma once

#include <rdma/rdma_cma.h>

#include <memory>
#include <span>
#include <string_view>

#include "support/endpoint.h"

namespace softhca::test {

// What the objects are made from.
struct Stock {
  explicit Stock(const Endpoint& end);

  ibv_context* context;
  ibv_pd* pd;
  ibv_cq* cq;
  Owned<ibv_td> td;
  Owned<ibv_dm> dm;
  Owned<ibv_xrcd> xrcd;
  Owned<ibv_qp> xrc_target;
  QueuePair datagram_qp;
  std::unique_ptr<rdma_event_channel, void (*)(rdma_event_channel*)> cm_channel;
  // With it librdmacm keeps the device open.
  std::unique_ptr<rdma_cm_id, int (*)(rdma_cm_id*)> listener;
  Pages pages{2 * kPage};
};

struct Creation {
  // What it takes besides the heap.
  enum Takes { kNothing, kQueueMemory, kDescriptors };

  const char* name;
  Takes takes;
  void* (*create)(const Stock& stock);
  int (*destroy)(void* object);
};

std::span<const Creation> creations();
const Creation& creation_of(std::string_view name);

}  // namespace softhca::test
