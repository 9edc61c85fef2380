#include "check/unmapping.h"

#include <dlfcn.h>

#include "report/stacks.h"

namespace softhca::check {
namespace {

using report::Ledger;
using UnmapWatcher = void (*)(uintptr_t begin, uintptr_t end);

// The ledger's slots that have ever been used. It only grows, so the watcher, which runs inside allocators, needs no
// lock.
std::array<os::Relaxed<uint16_t>, Ledger::kRegions> used_slots;
std::atomic<uint32_t> slots_used;
std::mutex listing_slots;  // two registrations must not take one place
std::atomic<bool> any_stale;
std::atomic<UnmapWatcher>* unmap_watcher = nullptr;

void on_unmapped(uintptr_t begin, uintptr_t end) {
  const Ledger& ledger = Ledger::own();
  for (const uint16_t slot : std::span(used_slots.data(), slots_used)) {
    report::RegionHistory& region = ledger.region_at(slot);
    const os::Range hole = os::Range{begin, end}.within({region.address, region.address + region.length});
    if (hole.empty()) continue;
    if (region.hole_end == 0) {
      region.unmapped = report::current_stack_without_cache();
      region.hole_begin = hole.begin;
      region.hole_end = hole.end;
    } else if (hole.begin <= region.hole_end && hole.end >= region.hole_begin) {
      region.hole_begin = std::min<uint64_t>(region.hole_begin, hole.begin);
      region.hole_end = std::max<uint64_t>(region.hole_end, hole.end);
    }
    any_stale = true;
  }
}

}  // namespace

void watch_for_unmapping() {
  unmap_watcher = static_cast<std::atomic<UnmapWatcher>*>(dlsym(RTLD_DEFAULT, "softhca_unmap_watcher"));
  if (unmap_watcher != nullptr) *unmap_watcher = on_unmapped;
}

void stop_watching_in_child() {
  if (unmap_watcher != nullptr) *unmap_watcher = nullptr;
  slots_used = 0;
  new (&listing_slots) std::mutex;
}

bool any_region_is_stale() { return any_stale.load(std::memory_order_relaxed); }

void note_registration(const device::MemoryRegion& region, report::StackId stack) {
  const device::Registration& registration = region.registration();
  const size_t slot = Ledger::region_slot(region.lkey);
  report::RegionHistory& history = Ledger::own().region_at(slot);
  history.length = 0;
  history.lkey = region.lkey;
  history.rkey = region.rkey;
  history.iova = (registration.access & IBV_ACCESS_ZERO_BASED) != 0 ? 0 : registration.iova;
  history.address = registration.address;
  history.hole_end = 0;
  history.registered = stack;
  history.is_gone = false;
  if ((registration.access & IBV_ACCESS_ON_DEMAND) == 0) history.length = registration.length;

  const std::lock_guard lock(listing_slots);
  if (history.is_listed) return;
  history.is_listed = true;
  used_slots[slots_used] = slot;
  ++slots_used;
}

void note_deregistration(const device::MemoryRegion& region, report::StackId stack) {
  report::RegionHistory* history = Ledger::own().find_region(region.lkey);
  if (history == nullptr) return;
  history->length = 0;
  history->deregistered = stack;
  history->is_gone = true;
}

}  // namespace softhca::check
