#include "fabric/local/adopter.h"

#include <sys/mman.h>
#include <sys/stat.h>

#include <numeric>

#include "fabric/local/adopted_calls.h"
#include "os/memory_check.h"
#include "os/page_mover.h"
#include "os/pinned.h"
#include "os/thread.h"
#include "os/tools.h"

namespace softhca::fabric {
namespace {

using namespace std::chrono_literals;
using Kind = os::Mapping::Kind;

// After each run in the file, for a mapping that the program grows behind our back.
constexpr uint64_t kRoomToGrow = uint64_t{1} << 38;

// When adoption no longer pays: a region that takes longer to copy than most programs run, or a program that
// registers so often that adoption would take more than its share of the time.
constexpr size_t kMostBytesToCopy = size_t{512} << 20;
constexpr int kTimeShare = 20;
constexpr os::Duration kTimeCredit = 500ms;

// Where the kernel can only list mappings.
constexpr size_t kLongestListing = 256;
constexpr uint32_t kListingsSkipped = 1024;

// The program's thread and the progress thread.
bool is_single_threaded() { return os::thread_count() == 2; }

// Only the main stack has a name. Another is known by the stack pointer, or by its guard.
bool may_be_stack(const os::Mapping& mapping, const std::optional<os::Mapping>& below) {
  constexpr size_t kLargestGuard = 64 << 10;
  if (mapping.range.contains(os::address_of(__builtin_frame_address(0)))) return true;
  return below && below->range.end == mapping.range.begin && below->protection == PROT_NONE &&
         below->range.size() <= kLargestGuard;
}

}  // namespace

Adopter::Adopter(AdoptPolicy policy)
    : policy_(policy),
      file_(os::set_aside(os::create_memfd(os::kAdoptedFileName.data()))),
      inode_(os::refer_to(fd()).inode),
      free_slots_(kMaxRuns) {
  map_.keep_aside();
  std::iota(free_slots_.rbegin(), free_slots_.rend(), 0);
  // Memcheck forgets what it knew of pages that are mapped anew.
  if (policy == AdoptPolicy::kAuto && os::under_valgrind()) policy_ = AdoptPolicy::kNever;
}

Adopter::~Adopter() {
  for (auto run = runs_.begin(); run != runs_.end();) run = give_back(run, false);
}

size_t Adopter::check_memory(os::Range bytes, bool write) {
  const std::lock_guard lock(mutex_);
  return os::check_memory(map_, bytes, write);
}

bool Adopter::wants_more() {
  if (policy_ == AdoptPolicy::kNever || free_slots_.empty()) return false;
  if (policy_ == AdoptPolicy::kAlways) return true;
  const os::Instant start = os::Clock::now();
  if (paid_until_ > start || !is_single_threaded()) return false;
  const bool pinned = os::may_have_pinned_pages();
  charge(start);
  return !pinned;
}

// Each moment spent on moving pages is paid off by so many spent otherwise.
void Adopter::charge(os::Instant start) {
  const os::Instant now = os::Clock::now();
  paid_until_ = std::max(paid_until_, now - kTimeCredit * kTimeShare) + (now - start) * kTimeShare;
}

// The parts within `pages`. Those that must not be adopted are not called anonymous.
std::vector<os::Mapping> Adopter::mappings_in(os::Range pages) {
  std::vector<os::Mapping> parts;
  if (listings_to_skip_ != 0) {
    --listings_to_skip_;
    return parts;
  }
  map_.rewind(kLongestListing);
  std::vector<os::Mapping> whole;
  for (uintptr_t at = pages.begin; at < pages.end; at = whole.back().range.end) {
    const std::optional<os::Mapping> mapping = map_.next(at);
    if (!mapping) break;
    whole.push_back(*mapping);
  }
  if (map_.gave_up() && !map_.indexed()) listings_to_skip_ = kListingsSkipped;

  const bool other_stacks = policy_ == AdoptPolicy::kAlways && !is_single_threaded();
  map_.rewind(kLongestListing);
  for (os::Mapping& mapping : whole) {
    const auto below = other_stacks ? map_.next(mapping.range.begin - 1) : std::nullopt;
    const bool unfit = mapping.protection != (PROT_READ | PROT_WRITE) || may_be_stack(mapping, below) ||
                       // A region over the whole heap has our own state in it, which the progress thread uses.
                       mapping.range.within(pages).contains(os::address_of(this));
    if (mapping.kind == Kind::kAnonymous && unfit) mapping.kind = Kind::kOther;
    parts.push_back(mapping.within(pages));
  }
  return parts;
}

std::vector<device::Extent> Adopter::expose(os::Range bytes, bool peers_have_access) {
  const std::lock_guard lock(mutex_);
  const os::Range pages = bytes.touched_pages();
  std::vector<os::Range> uncovered;
  if (peers_have_access && !bytes.whole_pages().empty() && wants_more()) uncovered = regions_.gaps(bytes.whole_pages());
  const auto first_run = runs_.upper_bound(pages.begin);
  const bool meets_run = peers_have_access && first_run != runs_.end() && first_run->second.range.begin < pages.end;
  const std::vector<os::Mapping> mappings =
      !uncovered.empty() || meets_run ? mappings_in(pages) : std::vector<os::Mapping>();

  std::vector<device::Extent> extents;
  for (const os::Mapping& mapping : mappings) {
    if (is_ours(mapping)) find_runs(mapping, extents);
    if (mapping.kind != Kind::kAnonymous) continue;
    for (const os::Range gap : uncovered) adopt(gap.within(mapping.range), extents);
  }
  regions_.add(pages);
  return extents;
}

bool Adopter::is_ours(const os::Mapping& mapping) const {
  return mapping.kind == Kind::kAdopted && mapping.inode == inode_;
}

// The program may have unmapped a run or moved it, so a run counts only where the kernel still shows it.
void Adopter::find_runs(const os::Mapping& mapping, std::vector<device::Extent>& extents) const {
  for (auto place = runs_.upper_bound(mapping.range.begin); place != runs_.end(); ++place) {
    const Run& run = place->second;
    if (run.range.begin >= mapping.range.end) break;
    const os::Mapping part = mapping.within(run.range);
    if (part.offset == run.offset + (part.range.begin - run.range.begin)) {
      extents.push_back({part.range, run.range, run.offset, run.slot});
    }
  }
}

void Adopter::adopt(os::Range pages, std::vector<device::Extent>& extents) {
  if (pages.empty() || free_slots_.empty()) return;
  // A run whose pages the program has replaced keeps its place while a region covers any of it.
  const auto next = runs_.upper_bound(pages.begin);
  if (next != runs_.end() && next->second.range.begin < pages.end) return;

  const os::Instant start = os::Clock::now();
  if (policy_ == AdoptPolicy::kAuto && pages.size() > kMostBytesToCopy && os::bytes_in_use(pages) > kMostBytesToCopy)
    return;
  const Run run{pages, next_offset_, free_slots_.back()};
  const uint64_t end = run.offset + pages.size() + kRoomToGrow;
  if (!os::resize_file(fd(), end)) return;
  next_offset_ = end;
  const auto place = runs_.emplace(pages.end, run).first;
  note_adopted(pages);
  if (os::move_into_file(pages, fd(), run.offset)) {
    free_slots_.pop_back();
    extents.push_back({pages, pages, run.offset, run.slot});
  } else {
    runs_.erase(place);
  }
  charge(start);
}

void Adopter::withdraw(os::Range bytes) {
  const std::lock_guard lock(mutex_);
  const os::Range pages = bytes.touched_pages();
  regions_.remove(pages);
  for (auto run = runs_.upper_bound(pages.begin); run != runs_.end() && run->second.range.begin < pages.end;) {
    const bool stays = regions_.touches(run->second.range) || os::may_have_pinned_pages();
    run = stays ? std::next(run) : give_back(run, is_single_threaded());
  }
}

// A program that closes every descriptor must still get its pages back, and its children their own.
void Adopter::notice_lost_file() {
  struct stat status {};
  if (!file_ || (fstat(fd(), &status) == 0 && status.st_ino == inode_)) return;
  file_.disown();
  map_.reopen();
  map_.keep_aside();
}

// Wherever the run's pages are mapped now.
std::vector<os::Mapping> Adopter::find_pages(const Run& run) {
  const auto in_run = [&](const os::Mapping& mapping) {
    return is_ours(mapping) && mapping.offset - run.offset < run.range.size() + kRoomToGrow;
  };
  map_.rewind();
  const std::optional<os::Mapping> home = map_.next(run.range.begin);
  if (home && home->range == run.range && in_run(*home)) return {*home};

  std::vector<os::Mapping> found;
  map_.rewind();
  map_.for_each(os::kAddressSpace, [&](const os::Mapping& mapping) {
    if (in_run(mapping)) found.push_back(mapping);
  });
  os::require(!map_.gave_up(), EIO);
  return found;
}

// A run that cannot be given back now stays as it is, which is safe.
Adopter::Runs::iterator Adopter::give_back(Runs::iterator place, bool alone) {
  const os::Instant start = os::Clock::now();
  const Run run = place->second;
  notice_lost_file();
  std::vector<os::Mapping> parts;
  try {
    parts = find_pages(run);
  } catch (const std::exception&) {
    return std::next(place);
  }
  // Pages that the program has moved may have been registered again where they are now.
  if (std::any_of(parts.begin(), parts.end(), [&](const os::Mapping& part) { return regions_.touches(part.range); })) {
    return std::next(place);
  }

  bool file_is_unused = true;
  for (const os::Mapping& part : parts) {
    if (!(alone ? os::move_out_of_file(part, fd()) : os::detach_from_file(part, fd()))) file_is_unused = false;
  }
  if (file_is_unused) os::punch_hole(fd(), run.offset, run.range.size() + kRoomToGrow);
  free_slots_.push_back(run.slot);
  charge(start);
  return runs_.erase(place);
}

void Adopter::before_fork() {
  mutex_.lock();
  notice_lost_file();
  if (!runs_.empty()) snapshot_.take(map_, fd(), inode_);
}

void Adopter::after_fork_in_parent() {
  snapshot_.discard();
  mutex_.unlock();
}

void Adopter::after_fork_in_child() {
  snapshot_.restore(fd());
  file_.reset();
  map_.close();
  mutex_.unlock();
}

}  // namespace softhca::fabric
