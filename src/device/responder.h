#pragma once

#include "device/fabric.h"

namespace softhca::device {

// Whoever runs the responder: the requester's process, or the QP's owner on its behalf.
struct Agent {
  ProcessId id;
  const Membership& members;
};

// Does what the responding adapter does with one piece of a request: begins, places, and after the last piece finishes.
// All that lasts between pieces is in `qp`, so any process may run any piece, and a piece that was answered with
// kPending, kUnreachable or kNotReady may be run again. The caller is announced in `host`.
Reply respond(Host& host, QpRecord& qp, const Request& request, const Agent& agent);

}  // namespace softhca::device
