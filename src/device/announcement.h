// How a record is taken away from under processes that hold no lock on it. A user announces itself and then checks the
// record; the owner revokes the record and then waits for those who have announced themselves. Both steps are
// sequentially consistent, so either the user sees the revocation or the owner sees the user.
#pragma once

#include "device/fabric.h"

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

 private:
  bool claim(AnnouncementSlot& slot, ProcessId self, Subject subject);

  AnnouncementSlot* slot_ = nullptr;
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
