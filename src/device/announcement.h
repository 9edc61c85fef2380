// How a record is taken away from under processes that hold no lock on it. A user announces itself and then checks the
// record; the owner revokes the record and then waits for those who have announced themselves. Both steps are
// sequentially consistent, so either the user sees the revocation or the owner sees the user.
#pragma once

#include <vector>

#include "device/membership.h"

namespace softhca::device {

// Which QP an announcement concerns, so that waiting for one QP is not held up by a stopped peer of another.
class Subject {
 public:
  static constexpr Subject anything() { return Subject(0); }
  static constexpr Subject qp(uint32_t index) { return Subject(index + 1); }
  [[nodiscard]] constexpr uint32_t tag() const { return tag_; }

 private:
  constexpr explicit Subject(uint32_t tag) : tag_(tag) {}
  uint32_t tag_;
};

class Announcement {
 public:
  // A slot's word: the process, the subject, and a count by which the owner tells one announcement from the next.
  static constexpr unsigned kCountBits = 11;
  static constexpr uint64_t kCountMask = (1 << kCountBits) - 1;

  // Where an announcement was made, and what it said.
  struct Habit {
    AnnouncementSlot* slot = nullptr;
    uint64_t word = 0;
  };

  // Makes an earlier one again. Fails if its slot is taken.
  explicit Announcement(const Habit& habit) { claim(*habit.slot, habit.word); }
  // Fails, rather than wait, if every slot is held by a live process.
  Announcement(Header& header, ProcessId self, Subject subject, const Membership& members);
  // For a process in its own segment, which has slots that no other process takes. It cannot fail.
  Announcement(Header& header, ProcessId self);

  // For an XRC target, which has one requester and so one slot. Fails if a live process holds it.
  Announcement(AnnouncementSlot& slot, ProcessId self, const Membership& members);

  Announcement(const Announcement&) = delete;
  Announcement& operator=(const Announcement&) = delete;
  ~Announcement() {
    // Release: the owner may reuse the memory as soon as it sees this.
    if (slot_ != nullptr) slot_->word.store(vacated_, std::memory_order_release);
  }

  explicit operator bool() const { return slot_ != nullptr; }
  [[nodiscard]] Habit habit() const { return {slot_, word_}; }

 private:
  bool claim(AnnouncementSlot& slot, uint64_t word) {
    uint64_t seen = slot.word.load(std::memory_order_relaxed) & kCountMask;
    vacated_ = (seen + 1) & kCountMask;
    word_ = word;
    if (slot.word.compare_exchange_strong(seen, word | vacated_)) slot_ = &slot;
    return slot_ != nullptr;
  }

  AnnouncementSlot* slot_ = nullptr;
  uint64_t word_ = 0;
  uint64_t vacated_ = 0;
};

// Returns once every announcement about `subject` that was made before the call has ended.
// It is the only wait on another process, and names that process if it takes long.
void await_announcers(Header& header, Subject subject, const Membership& members);

void await_announcer(AnnouncementSlot& slot, const Membership& members);

bool has_announcers(Header& header, Subject subject, const Membership& members);

// The announcements of one moment, for a work request, which must not wait for them to end.
class Announcers {
 public:
  explicit Announcers(Header& header);
  bool have_left(const Membership& members);

 private:
  std::vector<std::pair<AnnouncementSlot*, uint64_t>> present_;
};

}  // namespace softhca::device
