#pragma once

#include <array>
#include <deque>
#include <map>
#include <optional>
#include <string>

#include "soak/model.h"
#include "soak/site.h"
#include "support/peer.h"

namespace softhca::test {

// The processes that one thread's programs run in: this one, and a peer for each other site.
class Stage {
 public:
  explicit Stage(ibv_context* context);

  Board& board() const { return board_->get(); }
  void open(size_t memory, const ibv_srq_attr& srq);
  void close();
  const Peer& peer(size_t site) const { return peers_.at(site - 1); }

  template <typename Task>
  auto at(size_t site, const Task& task) {
    return site == 0 ? task(*own_site_) : peers_.at(site - 1).run([task] { return task(*peer_site()); });
  }

 private:
  static std::optional<Site>& peer_site();

  ibv_context* context_;
  std::optional<MappedBoard> board_;
  std::deque<Peer> peers_;
  std::optional<Site> own_site_;
};

// How often each thing happened.
using Tally = std::map<std::string, uint64_t>;

// Makes each call on the adapter and in the model, lets the adapter catch up, and throws if the two then differ.
class Lockstep {
 public:
  Lockstep(Stage& stage, size_t memory, const ibv_srq_attr& srq, Tally& tally);

  Model& model() { return model_; }
  uint64_t base(size_t site) const { return bases_.at(site); }
  std::string latest_calls() const;

  // The program's own stores, of bytes that are new each time.
  void scribble(size_t site, std::span<const Span> spans);
  void change_pages(size_t site, const PageChange& change);
  void fork(size_t site, bool child_uses_verbs);
  // Until `resume`, or until a request may need its process, no call may be made at the stopped site.
  void stop(size_t site);
  void resume();

  void register_region(size_t site, size_t slot, const RegionPlan& plan);
  void reregister_region(size_t site, size_t slot, const RegionPlan& plan, int changes);
  // Returns the buffers that small SENDs have yet to reach.
  std::vector<Span> deregister_region(size_t site, size_t slot);

  // A bind or an invalidation needs a QP that is ready and idle, and ends by emptying that QP's send CQ.
  void bind_window(size_t slot, const RegionPlan& plan, const Binding& binding, uint64_t id);
  void invalidate_window(size_t slot, size_t by_qp, uint64_t id);
  void free_window(size_t site, size_t slot);

  void replace_qp(size_t slot, const QpPlan& plan);
  // Says what a QP in RESET is to be connected to. `advance` then takes it one state further.
  void aim(size_t slot, size_t peer, const Path& path, uint64_t connection);
  void advance(size_t slot);
  void move(size_t slot, ibv_qp_state state);
  void skip_a_state(size_t slot);
  // A connected QP's rights, or a UD QP's Q_Key.
  void change_guard(size_t slot, unsigned access, uint32_t qkey);

  void post_sends(size_t slot, const Chain& chain, PostApi api);
  void post_receives(size_t slot, const Chain& chain);

  void poll(size_t site, size_t cq, size_t count, size_t batch);
  void resize(size_t site, size_t cq, size_t capacity);
  void arm(size_t site, size_t cq, bool solicited_only);

 private:
  template <typename... Words>
  void note(const Words&... words);
  void note_chain(const char* verb, size_t slot, const Chain& chain);
  void modify(size_t slot, const Transition& transition);
  void await_window(size_t qp, uint64_t id, ibv_wc_opcode opcode);
  void open_side_lines();
  void settle();
  void compare();

  Stage& stage_;
  Tally& tally_;
  Model model_;
  std::array<uint64_t, kSites> bases_{};
  std::array<Address, kQps> aims_{};
  std::deque<std::string> calls_;
  uint64_t scribbles_ = 0;
};

}  // namespace softhca::test
