// What a random program does beside its verbs: it changes its pages, forks, and is stopped.

#include <algorithm>

#include "soak/program.h"

namespace softhca::test {

// Those of the span, or some of them.
void Program::change_pages(size_t site, const Span& span) {
  if (span.length == 0) return;
  PageChange change = PageChange::of(span);
  if (dice_.percent(60)) {
    const uint32_t count = dice_.between(1, dice_.percent(50) ? 1 : change.count);
    change.first_page += dice_.below(change.count - count + 1);
    change.count = count;
  }
  change.kind = dice_.among({PageChange::kUnmap, PageChange::kMapOver, PageChange::kDiscard, PageChange::kMoveAway,
                             PageChange::kMoveAway, PageChange::kProtect, PageChange::kProtect, PageChange::kProtect});
  change.protection = dice_.among({PROT_NONE, PROT_READ});
  if (change.kind == PageChange::kProtect && !SiteMemory::can_be_protected()) return;
  calls_.change_pages(site, change);
  if (change.kind == PageChange::kProtect || change.kind == PageChange::kMoveAway) to_undo_[site].push_back(change);
  if (dice_.percent(50)) calls_.scribble(site, std::array{span});
}

void Program::change_any_pages(size_t site) {
  if (!to_undo_[site].empty() && dice_.percent(50)) {
    PageChange change = to_undo_[site].back();
    to_undo_[site].pop_back();
    if (change.kind == PageChange::kMoveAway) change.kind = PageChange::kMoveBack;
    change.protection = kReadWrite;
    return calls_.change_pages(site, change);
  }
  const std::vector<Span> lent = model_.lent(site);
  const std::optional<Model::Region>& region = model_.hosts[site].regions[dice_.below(kRegionsPerSite)];
  if (!lent.empty() && dice_.percent(50)) return change_pages(site, dice_.among(lent));
  if (region) change_pages(site, region->plan.span());
}

void Program::unprotect(size_t site, const Span& span, int needed) {
  if (!model_.hosts[site].memory.permits(span, needed)) calls_.change_pages(site, PageChange::of(span));
}

// A sanitizer's runtime cannot be relied on in a child of busy threads, and ThreadSanitizer lets it start none. On the
// wire a child that opens the device would take a share of the host's packets with it.
void Program::fork(size_t site) {
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
  constexpr bool kIsSanitized = true;
#else
  constexpr bool kIsSanitized = false;
#endif
  const bool uses_verbs = dice_.percent(40) && !kIsSanitized && !peers_are_elsewhere();
  if (site != 0 || !kIsSanitized) calls_.fork(site, uses_verbs);
}

// A request that is being retried might be caught half way. On the wire a stopped process is as silent as a dead one.
bool Program::can_stop(size_t site) const {
  return site != 0 && !peers_are_elsewhere() &&
         std::all_of(model_.qps.begin(), model_.qps.end(),
                     [](const Model::Qp& qp) { return qp.state != IBV_QPS_RTS || qp.unfinished.empty(); });
}

void Program::post_to_stopped(size_t slot, const Chain& chain, PostApi api) {
  const QpPlan qp = model_.qps[slot].plan;
  calls_.stop(model_.qps[chain.all[0].target].plan.site);
  calls_.post_sends(slot, chain, api);
  if (dice_.percent(70)) drain(qp.site, qp.send_cq);
  const uint32_t roll = dice_.below(100);
  const std::optional<size_t> region = region_with(qp.site, chain.all[0].spans[0].key);
  if (roll < 20 && region && region < kType1Window) {
    replace_region(qp.site, *region);
  } else if (roll < 30) {
    calls_.move(slot, IBV_QPS_RESET);
  } else if (roll < 40) {
    replace_qp(slot);
  }
  calls_.resume();
}

}  // namespace softhca::test
