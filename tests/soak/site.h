#pragma once

#include <array>
#include <map>
#include <optional>
#include <tuple>

#include "soak/site_memory.h"
#include "support/wait.h"

namespace softhca::test {

// One process's share of a random program: memory and verbs objects. It makes the calls, and knows nothing of the
// model.
class Site {
 public:
  Site(ibv_context* context, Board& board, size_t number, size_t memory, const ibv_srq_attr& srq);

  uint64_t base() const { return reinterpret_cast<uintptr_t>(memory_.data()); }
  const SiteMemory& memory() const { return memory_; }
  // The child checks its copy of the memory, and wrecks it. Throws if the child fails.
  void fork_a_child(bool uses_verbs) const;

  Keys register_region(size_t slot, const RegionPlan& plan);
  Keys reregister_region(size_t slot, const RegionPlan& plan, int changes);
  void deregister_region(size_t slot) { regions_.at(slot).reset(); }

  // These post a signalled request. A bind returns the window's new key.
  uint32_t bind_window(size_t slot, const RegionPlan& plan, const Binding& binding, uint64_t id);
  void invalidate_window(size_t slot, size_t by_qp, uint64_t id);
  void free_window(size_t slot) { windows_.at(slot - kType1Window).reset(); }

  Address create_qp(size_t slot, const QpPlan& plan);
  void destroy_qp(size_t slot) { qps_.at(slot).reset(); }
  const QueuePair& qp(size_t slot) const { return qps_.at(slot).value(); }

  // These post the board's chain.
  Posted post_sends(size_t slot, PostApi api);
  Posted post_receives(size_t slot);

  ibv_cq* cq(size_t slot) const { return cqs_.at(slot).get(); }
  // Waits for so many completions, asking for `batch` at a time, and leaves them on the board. Returns how many came.
  size_t poll(size_t slot, size_t count, size_t batch, Milliseconds limit);

  // These throw if the site is not as it should be.
  void await(const std::array<Standing, kQps>& standings) const;
  void take_events(std::array<bool, kCqsPerSite> due) const;

  // A connection of its own to another site. A round trip on it overtakes no packet in either direction.
  QueuePair& side_line(size_t site);

 private:
  ibv_ah* handle_for(ibv_pd* domain, const Work& work);
  int poll_extended(size_t most, ibv_wc* completions) const;

  ibv_context* context_;
  Board& board_;
  SiteMemory memory_;
  std::array<Owned<ibv_pd>, kDomainsPerSite> domains_;
  Owned<ibv_comp_channel> channel_;
  ibv_cq_ex* extended_cq_ = nullptr;  // The last of `cqs_`.
  std::array<Owned<ibv_cq>, kCqsPerSite> cqs_;
  Owned<ibv_cq> side_cq_;
  Owned<ibv_srq> srq_;
  std::map<std::tuple<ibv_pd*, uint64_t, bool>, Owned<ibv_ah>> handles_;
  std::array<Owned<ibv_mr>, kRegionsPerSite> regions_;
  std::array<std::optional<QueuePair>, kQps> qps_;
  std::array<std::optional<QueuePair>, kSites> side_lines_;
  std::array<Owned<ibv_mw>, kKeysPerSite - kType1Window> windows_;
};

}  // namespace softhca::test
