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

// The same on XRC, where the caller is announced in `target` as well. `srq` is the record in `host` that has the
// request's SRQ number, or null if there is none anywhere.
Reply respond(Host& host, XrcTargetRecord& target, QpRecord* srq, const Request& request, const Agent& agent);

// Whether the QP takes any notice of packets with that envelope.
bool accepts(Host& host, const QpRecord& qp, const Envelope& envelope);

// Flushes the receive of a message that a target will not finish.
void flush_parked(Host& host, QpRecord& srq, uint32_t parked_receive, uint32_t target_num);

}  // namespace softhca::device
