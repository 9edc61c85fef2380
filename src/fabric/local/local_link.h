#pragma once

#include "fabric/local/mailbox.h"
#include "fabric/local/peers.h"

namespace softhca::fabric {

// Runs the responder in the posting thread, on the target's own records.
class LocalLink final : public device::Link {
 public:
  LocalLink(Registry& registry, Peers& peers, device::Host& own)
      : registry_(registry), peers_(peers), own_(own), agent_{own.id(), registry}, meter_(registry, own.id()) {}
  ~LocalLink() override;

  void prepare(uint32_t dest_qp) override;
  device::Reply transmit(const device::Request& request) override;
  void abandon() override { outbox_.withdraw(); }

 private:
  // The QP that the last request went to.
  struct Target {
    uint32_t qp_num = 0;
    uint32_t index = 0;
    ProcessId process = 0;
    device::QpRecord* qp = nullptr;
    device::Host* host = nullptr;
    std::shared_ptr<Peer> peer;  // null if the QP is this process's
  };

  device::Verdict resolve(uint32_t qp_num);
  device::Reply send(const device::Request& request);
  device::Reply deliver(const device::Request& request);
  [[nodiscard]] device::PortId target_port() const;
  void forget_target();

  const Registry& registry_;
  Peers& peers_;
  device::Host& own_;
  device::Agent agent_;
  Target target_;
  Outbox outbox_;
  Meter meter_;
};

}  // namespace softhca::fabric
