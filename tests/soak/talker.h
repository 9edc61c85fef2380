#pragma once

#include <array>
#include <functional>
#include <optional>
#include <vector>

#include "soak/dice.h"
#include "support/queue_pair.h"

namespace softhca::test {

// Keeps traffic of every kind going with two other processes, in both directions, and throws at the first wrong byte,
// status or order. Both links share its CQs, its SRQ and its UD QP.
class Talker {
 public:
  static constexpr size_t kLinks = 2;

  // What the other end of a link must know.
  struct Card {
    Address reliable;
    Address unreliable;
    Address datagram;
    Remote pattern;
    Remote mirror;
    Remote counter;
  };

  explicit Talker(uint64_t seed);

  Card open_link(size_t number);
  void connect(size_t number, const Card& peer, const Path& path);
  // From now on its requests may end with IBV_WC_RETRY_EXC_ERR.
  void expect_failure(size_t number) { links_.at(number).value().may_fail = true; }
  // Or with an error that the peer reports.
  void expect_refusal(size_t number) { links_.at(number).value().may_be_refused = true; }
  // Flushes its requests, for a link that would take too long to give up.
  void hang_up(size_t number);
  // Whether it also registers, resizes, creates and destroys, which may wait for a stopped peer.
  void make_control_calls(bool makes);

  void talk_until(const std::function<bool()>& condition, const char* what);
  // Until the link has carried so many more RC messages each way.
  void exchange(size_t number, uint32_t messages);
  // Awaits the link's failure and destroys it, then waits until every shared receive has come back. Returns how many RC
  // requests it had carried.
  uint64_t bury(size_t number);

  // Destroys the link's QPs and deregisters its memory, whatever its stopped peer was doing. Returns as `bury` does.
  uint64_t cut(size_t number);
  // Once that peer has gone on and left: it must have touched nothing, and every shared receive must come back.
  void recover_from_cut(size_t number);

  uint64_t completions() const { return completions_; }
  bool has_intact_pattern() const;
  // For a forked child, whose stores its parent must not see.
  void wreck_memory() const;

 private:
  static constexpr uint32_t kWindow = 8;

  // One QP's requests, which are numbered from 0.
  struct Flow {
    uint32_t posted = 0;
    uint32_t completed = 0;
    uint32_t next_arrival = 0;
  };

  struct Link {
    std::span<uint8_t> mirror;  // A WRITE puts part of the pattern in the same place here.
    std::span<uint8_t> sinks;
    std::span<uint8_t> counter;
    Owned<ibv_mr> region;  // Of those three.
    Owned<ibv_ah> route;
    QueuePair reliable;
    QueuePair unreliable;
    Card peer;
    Flow reliable_flow;
    Flow unreliable_flow;
    uint64_t additions = 0;
    bool is_connected = false;
    bool may_fail = false;
    bool may_be_refused = false;
    bool has_failed = false;
    bool is_hung_up = false;
  };

  // A receive buffer, whose number is its request's id.
  struct Buffer {
    std::span<uint8_t> bytes;
    ibv_qp* qp = nullptr;  // Null for the SRQ.
    uint64_t posted_at = 0;
  };

  std::span<uint8_t> carve(size_t size);
  QueuePair make_qp(ibv_qp_type type) const;
  void post_receive(size_t buffer);
  void post_next(const Link& link, const QueuePair& qp, Flow& flow);
  bool poll(ibv_cq* cq, void (Talker::*take)(const ibv_wc&));
  Link* link_with(uint32_t qp_num);
  void take_send(const ibv_wc& completion);
  void check_fetched(Link& link, uint32_t number);
  void take_receive(const ibv_wc& completion);
  void check_and_wipe(std::span<uint8_t> bytes, uint32_t offset, const char* what) const;
  void check_mirror(const Link& link) const;
  void await_shared_receives();
  void make_a_control_call();
  void take_event() const;

  Dice dice_;
  Pages memory_;
  size_t carved_ = 0;
  std::span<uint8_t> pattern_;
  std::array<std::span<uint8_t>, kLinks> link_memory_;
  std::vector<Buffer> buffers_;
  Owned<ibv_context> context_;
  Owned<ibv_pd> pd_;
  Owned<ibv_mr> mr_;
  Owned<ibv_comp_channel> channel_;
  Owned<ibv_cq> send_cq_;
  Owned<ibv_cq> recv_cq_;
  Owned<ibv_srq> srq_;
  QueuePair datagram_;
  Flow datagram_flow_;
  std::array<std::optional<Link>, kLinks> links_;
  Owned<ibv_ah> cut_route_;          // Datagrams may still be waiting to take it.
  std::vector<size_t> cut_buffers_;  // Receives that went with the QPs of a link that was cut.
  uint64_t receives_posted_ = 0;
  uint64_t completions_ = 0;
  bool makes_control_calls_ = false;
};

}  // namespace softhca::test
