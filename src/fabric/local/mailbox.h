// Tier 3, and atomics on memory that is not adopted. A requester copies one piece of a request into a letter in the
// responder's segment; the responder's own process runs it there, and the requester comes back for the reply.
#pragma once

#include "device/responder.h"
#include "fabric/local/peer.h"

namespace softhca::fabric {

struct MailboxRecord;
struct Letter;

class Mailbox {
 public:
  explicit Mailbox(os::Arena& arena);

  [[nodiscard]] os::Offset offset() const { return record_.offset(); }

  // Answers the letters that have been posted.
  void serve(device::Host& own, const device::Agent& agent);

 private:
  os::Block record_;
  os::Block data_;
};

// A requester's one letter in a peer's mailbox.
class Outbox {
 public:
  Outbox() = default;
  Outbox(const Outbox&) = delete;
  Outbox& operator=(const Outbox&) = delete;
  ~Outbox() { withdraw(); }

  [[nodiscard]] bool is_waiting() const { return letter_ != nullptr; }

  // Posts as much of the request as a letter holds, unless no letter is free. `peer` outlives the letter.
  void post(Peer& peer, uint32_t qp_index, const device::Request& request, const device::Agent& agent);
  // With the request that was posted. Verdict::kPending until there is a reply.
  device::Reply collect(const device::Request& request);
  void withdraw();

 private:
  Peer* peer_ = nullptr;
  Letter* letter_ = nullptr;
  std::byte* data_ = nullptr;
  uint32_t length_ = 0;
};

}  // namespace softhca::fabric
