#pragma once

#include <cstdint>

#include "invariants/tools.h"

namespace softhca::test {

// A receive queue and CQ that several processes flood at once: an SRQ behind RC QPs, or one UD QP.
class SharedReceiver {
 public:
  explicit SharedReceiver(ibv_qp_type type);

  // Every message from this peer carries `label` as its immediate data, length and pattern.
  Running<ibv_wc_status> start_sender(Peer& peer, uint32_t label);
  // Checks and reposts whatever arrives, until `count` messages have come from this sender.
  void take_from(uint32_t label, size_t count);
  // What a server does when an RC client has gone. As on hardware, its QP holds a half-filled receive until then.
  void disconnect_newest_sender();
  // Stops reposting. Each buffer must then come back exactly once, filled or flushed.
  void expect_every_buffer_back();

 private:
  ibv_wc take();
  void post(uint64_t slot) const;

  Endpoint end_;
};

}  // namespace softhca::test
