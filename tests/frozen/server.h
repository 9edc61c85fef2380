#pragma once

#include <optional>
#include <set>
#include <vector>

#include "support/endpoint.h"

namespace softhca::test {

// Gives up at once on a peer that does not answer, or has no receive.
constexpr Path kHasty{.timeout = 1, .retry_count = 0, .rnr_retry = 0};

// What a sender must know of a server.
struct Destination {
  Address address;
  uint32_t srq_num = 0;  // On XRC.
  uint32_t qkey = kQkey;
};

// A sending QP of any transport, on an endpoint's domain and CQ.
class Sender {
 public:
  Sender(const Endpoint& end, ibv_qp_type type);

  const QueuePair& qp() const { return qp_; }
  void connect(const Destination& destination);
  // The result points into `request`.
  ibv_send_wr work_request(Request& request) const;
  ibv_wc_status execute(Request request) const { return qp_.execute_raw(work_request(request)).status; }

 private:
  QueuePair qp_;
  uint32_t srq_num_ = 0;
};

// The receiving queues of one transport, which keep account of their receives. For XRC, `type` is the sender's.
class Server {
 public:
  static constexpr uint32_t kDepth = 4;

  Server(const Endpoint& end, ibv_qp_type type, bool has_srq);

  ibv_cq* cq() const { return cq_.get(); }
  bool has_srq() const { return srq_ != nullptr; }

  // Makes a QP if there is none, and takes it from RESET to RTR. Each connection has a Q_Key of its own.
  Destination accept(const Address& sender);
  ibv_qp_state state() const;
  void move_to(ibv_qp_state state) const;
  void destroy_qp();

  void post_receives(const ibv_sge& buffer);
  // Fails the test for a completion that is not of an outstanding receive.
  std::vector<ibv_wc> poll();
  // Uses up every receive. Fails the test if one comes twice, or more than `may_be_lost` never come.
  void settle(size_t may_be_lost);
  void forget_receives() { outstanding_.clear(); }

 private:
  void create_qp();
  void send_until_empty();

  const Endpoint& end_;
  ibv_qp_type type_;
  Owned<ibv_cq> cq_;
  Owned<ibv_xrcd> xrcd_;
  Owned<ibv_srq> srq_;
  Owned<ibv_qp> qp_;
  uint32_t qkey_ = kQkey;
  uint64_t next_id_ = 0;
  std::set<uint64_t> outstanding_;
};

}  // namespace softhca::test
