#pragma once

#include <array>
#include <optional>
#include <vector>

#include "soak/dice.h"
#include "soak/lockstep.h"

namespace softhca::test {

// A random program of verbs, valid and invalid. It leaves out only what has no single right outcome: a race between
// two requests, a store to a buffer that the adapter has, and a CQ's overrun.
class Program {
 public:
  Program(Stage& stage, uint64_t seed, Tally& tally);

  void run();
  std::string latest_calls() const { return calls_.latest_calls(); }

 private:
  // What a buffer is wanted for.
  struct Need {
    size_t site = 0;
    size_t domain = 0;
    unsigned rights = 0;
    std::optional<size_t> qp;  // That a peer reaches it through.
  };

  bool errs() { return dice_.below(1000) < errors_per_thousand_; }
  void step();

  RegionPlan plan_region(size_t site);
  std::optional<size_t> region_with(size_t site, uint32_t key) const;
  bool is_awaited(size_t site, size_t slot, bool also_by_peers) const;
  void deregister(size_t site, size_t slot);
  void register_region(size_t site, size_t slot, const RegionPlan& plan);
  void replace_region(size_t site, size_t slot);
  void change_region(size_t site, size_t slot);
  void provide(const Need& need);

  void change_pages(size_t site, const Span& span);
  void change_any_pages(size_t site);
  void unprotect(size_t site, const Span& span, int needed);
  void fork(size_t site);
  bool can_stop(size_t site) const;
  void post_to_stopped(size_t slot, const Chain& chain, PostApi api);

  bool is_idle(size_t slot) const;
  void bind_window(size_t slot, size_t window);
  void change_window(size_t slot, size_t window);
  void invalidate_by_send(size_t slot, uint32_t key);
  void free_windows(size_t site, size_t Binding::*part, size_t slot);

  void replace_qp(size_t slot);
  void release_peer(size_t slot);
  void connect(size_t slot);
  void mend(size_t slot);
  void disturb(size_t slot);
  void make_fail(size_t slot);

  uint32_t pick_length();
  Span pick_span(const Need& need, uint32_t length, uint32_t alignment = 1);
  void pick_buffers(Work& work, const Need& need, uint32_t length, uint32_t most_spans);
  bool reserve(size_t site, std::span<const Span> spans);
  void forget_reservations();

  Work plan_send(size_t slot, PostApi api, size_t target, uint32_t room, const Chain& earlier);
  void pick_remote(Work& work, const Chain& earlier, uint32_t length);
  void address(Work& work, size_t target);
  void send(size_t slot);
  void post(size_t slot, Chain& chain, PostApi api);
  void receive(size_t slot, const std::vector<uint32_t>& lengths);
  void receive_around(size_t slot, const std::vector<uint32_t>& lengths);
  void repeat(size_t slot);
  void repeat_a_few_times(size_t slot);
  void repeat_after_a_change(size_t slot);

  void make_room(size_t site, size_t cq, size_t more);
  void drain(size_t site, size_t cq);
  void use_cq(size_t site, size_t cq);

  Dice dice_;
  uint32_t memory_;
  uint32_t errors_per_thousand_;
  uint32_t paging_percent_;  // Pages that were changed take slower paths, so some programs change few or none.
  Lockstep calls_;
  Model& model_;
  uint64_t serial_ = 0;
  uint32_t reuse_percent_ = 10;  // Of receives, that have the buffers of the one before.
  std::array<std::vector<Span>, kSites> reserved_;
  std::array<std::vector<Model::Region>, kSites> deregistered_;
  std::array<std::vector<PageChange>, kSites> to_undo_;
  std::array<std::optional<Work>, kQps> last_sends_;
  std::array<std::optional<Work>, kQps> last_receives_;
};

}  // namespace softhca::test
