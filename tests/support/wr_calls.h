#pragma once

// A request as calls of the ibv_wr_* family, for use between ibv_wr_start and ibv_wr_complete.

#include "support/queue_pair.h"

namespace softhca::test {

void build_operation(ibv_qp_ex* qp, const Request& request);
void build_data(ibv_qp_ex* qp, const Request& request);

}  // namespace softhca::test
