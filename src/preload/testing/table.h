/* How libsofthca-testing reaches the preloaded library. Entries are only ever added, at the end. */
#pragma once

#include "softhca/testing.h"

struct SofthcaTestingTable {
  const char* (*error)(void);
  int (*arm)(const char* rule, struct ibv_qp* qp);
  long (*firings)(int rule);
  int (*clear)(int rule);
  int (*hold)(struct ibv_cq* cq);
  int (*release)(struct ibv_cq* cq);
  long (*findings)(const char* id);
  long (*finding)(size_t index, char* json, size_t size);
  int (*expected_findings)(void);
};
