#include "device/announcement.h"

#include "os/clock.h"

namespace softhca::device {
namespace {

constexpr unsigned kCountBits = Announcement::kCountBits;
constexpr uint64_t kCountMask = Announcement::kCountMask;
constexpr uint64_t word_for(ProcessId self, Subject subject) {
  return uint64_t{self} << 32 | uint64_t{subject.tag()} << kCountBits;
}
constexpr ProcessId announcer(uint64_t word) { return word >> 32; }
constexpr uint32_t subject_tag(uint64_t word) { return static_cast<uint32_t>(word) >> kCountBits; }

constexpr uint32_t kOwnSlots = 64;
constexpr uint32_t kPeerSlots = kAnnouncementSlots - kOwnSlots;

// Each thread keeps to one slot where it can, so that the line stays in its cache.
uint32_t preferred_slot(ProcessId self) {
  static std::atomic<uint32_t> threads;
  static thread_local uint32_t number = 0;
  if (number == 0) [[unlikely]]
    number = ++threads;
  return number + self * 5;
}

bool concerns(uint64_t word, Subject subject) {
  return announcer(word) != 0 && (subject.tag() == 0 || subject.tag() == subject_tag(word));
}

// True if the announcement `word` is over because its process is.
bool clear_if_gone(AnnouncementSlot& slot, uint64_t word, const Membership& members) {
  if (!members.is_gone(announcer(word))) return false;
  slot.word.compare_exchange_strong(word, word & kCountMask);
  return true;
}

void await(AnnouncementSlot& slot, uint64_t word, const Membership& members) {
  os::Instant complain_at = os::Clock::now() + std::chrono::seconds(2);
  for (os::Backoff backoff; slot.word == word && !clear_if_gone(slot, word, members); backoff.pause()) {
    if (os::Clock::now() < complain_at) continue;
    os::warn("waiting for " + members.describe(announcer(word)) +
             ", which has stopped in the middle of an access to this process's memory; continue or kill it");
    complain_at = os::kNever;
  }
}

}  // namespace

Announcement::Announcement(Header& header, ProcessId self, Subject subject, const Membership& members) {
  const uint32_t first = preferred_slot(self);
  for (uint32_t i = 0; i < kPeerSlots; ++i) {
    if (claim(header.announcements[kOwnSlots + (first + i) % kPeerSlots], word_for(self, subject))) return;
  }
  // Clears the slots of the dead, for the next attempt.
  for (AnnouncementSlot& slot : header.announcements) {
    if (const uint64_t word = slot.word; announcer(word) != 0) clear_if_gone(slot, word, members);
  }
}

Announcement::Announcement(Header& header, ProcessId self) {
  os::Backoff backoff;
  for (uint32_t i = preferred_slot(self);
       !claim(header.announcements[i % kOwnSlots], word_for(self, Subject::anything())); ++i) {
    backoff.pause();
  }
}

Announcement::Announcement(AnnouncementSlot& slot, ProcessId self, const Membership& members) {
  if (const uint64_t word = slot.word; announcer(word) != 0) clear_if_gone(slot, word, members);
  claim(slot, word_for(self, Subject::anything()));
}

Announcers::Announcers(Header& header) {
  for (AnnouncementSlot& slot : header.announcements) {
    if (const uint64_t word = slot.word; announcer(word) != 0) present_.emplace_back(&slot, word);
  }
}

bool Announcers::have_left(const Membership& members) {
  std::erase_if(present_, [&](const auto& seen) {
    return seen.first->word != seen.second || clear_if_gone(*seen.first, seen.second, members);
  });
  return present_.empty();
}

void await_announcer(AnnouncementSlot& slot, const Membership& members) {
  if (const uint64_t word = slot.word; announcer(word) != 0) await(slot, word, members);
}

void await_announcers(Header& header, Subject subject, const Membership& members) {
  for (AnnouncementSlot& slot : header.announcements) {
    if (const uint64_t word = slot.word; concerns(word, subject)) await(slot, word, members);
  }
}

bool has_announcers(Header& header, Subject subject, const Membership& members) {
  return std::any_of(header.announcements.begin(), header.announcements.end(), [&](AnnouncementSlot& slot) {
    const uint64_t word = slot.word;
    return concerns(word, subject) && !clear_if_gone(slot, word, members);
  });
}

}  // namespace softhca::device
