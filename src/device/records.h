// The adapter half of every object: what a process keeps in its segment, for its peers to act on.
// Records hold no pointers, and all zeroes is their initial state. Any change here needs a new kLayoutVersion.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>

#include "adapter/doorbell.h"
#include "adapter/identity.h"
#include "device/generation.h"
#include "device/refusal.h"
#include "os/file.h"
#include "os/segment.h"
#include "os/sync.h"

namespace softhca::device {

constexpr uint32_t kLayoutVersion = 5;

using os::kCacheLine;
using os::Offset;
using os::Relaxed;

// Names a member of a fabric, and is not used again for another. Never 0.
using ProcessId = uint32_t;

// Names a QP, CQ or SRQ to its owner's progress engine.
using TaskId = uint32_t;
constexpr uint32_t kMaxTasks = 1 << 20;

constexpr uint32_t kMaxPorts = 2;

struct PortRecord {
  std::array<Gid, adapter::kMaxPopulatedGids> gids;
  std::array<Framing, adapter::kMaxPopulatedGids> framings;
  uint8_t gid_count;
  uint16_t lid;
  PortId id;
  std::atomic<uint32_t> qkey_violations;

  [[nodiscard]] size_t populated() const { return std::min<size_t>(gid_count, gids.size()); }

  void take_addresses(const PortRecord& from) {
    gids = from.gids;
    framings = from.framings;
    gid_count = from.gid_count;
    lid = from.lid;
    id = from.id;
  }
};

// A run of a region's pages that lies in the owner's file of adopted pages.
struct Extent {
  os::Range range;
  os::Range run;  // all that was adopted with it, which a peer maps as one window
  uint64_t run_offset;
  uint32_t run_slot;
};

// How a region's bytes can be reached. See pins.h.
enum class Reach : uint8_t {
  kDirect,    // at their addresses
  kGuarded,   // at their addresses, where a load or a store may fault
  kIndirect,  // only the owner knows where they are
};

struct alignas(kCacheLine) RegionRecord {
  static constexpr uint64_t kRevoked = uint64_t{1} << 32;

  // The lkey, and kRevoked; 0 while free. Storing it publishes the fields below.
  std::atomic<uint64_t> key;
  uint32_t rkey;
  uint32_t pd;
  uint32_t access;
  Relaxed<uint32_t> extent_count;
  uint64_t iova;
  uint64_t length;
  uint64_t address;
  Offset extents;
  // Sequentially consistent, as part of a revocation: see announcement.h.
  std::atomic<Reach> reach;
  Relaxed<bool> has_carried_bytes;
  // A window has a record of this kind too, and the reach and extents of its region. While unbound it is revoked.
  bool is_window;
  uint32_t qp_num;  // the only QP that a window of type 2 serves; otherwise 0
  uint32_t region;  // the index of a window's region

  [[nodiscard]] os::Range range() const { return {address, address + length}; }
  [[nodiscard]] bool is_on_demand() const { return (access & IBV_ACCESS_ON_DEMAND) != 0; }
};

// The most bytes of a SEND that any profile lets travel beside its completion.
constexpr uint32_t kMaxCarried = adapter::kMaxInlineScatter;

struct Cqe {
  union {
    uint64_t wr_id;                     // of a send. A receive's stays in its WQE
    std::array<std::byte, 16> carried;  // if they fit
  };
  uint64_t timestamp;
  uint32_t qp_index;
  uint32_t wqe;  // send: the count of requests posted before it; receive: its slot
  uint32_t byte_len;
  uint32_t immediate;
  uint32_t src_qp;
  uint16_t slid;
  uint8_t sl;
  uint8_t status;  // ibv_wc_status
  uint8_t opcode;  // ibv_wc_opcode
  uint8_t flags;   // ibv_wc_flags
  uint8_t carried_offset;
  uint8_t carried_length;
  Generation generation;  // of a receive's QP

  [[nodiscard]] bool is_receive() const { return (opcode & IBV_WC_RECV) != 0; }
};

// One line, so that the poller's wait and its reading of the completion are a single cache miss. See cq_ring.h.
struct alignas(kCacheLine) CqEntry {
  std::atomic<uint64_t> slot;
  Cqe cell;
};
static_assert(sizeof(CqEntry) == kCacheLine);

// Followed by the cells' claims, the entries, and the cells' annexes.
struct alignas(kCacheLine) CqRing {
  uint64_t first;  // the position of slot 0 in its first lap
  Offset next;     // the ring that follows the resize marker
  uint32_t capacity;
  uint32_t slot_bits;
  // Producers' hints. Either may be stale.
  alignas(kCacheLine) Relaxed<uint64_t> tail;
  std::atomic<uint64_t> polled;
};

// A work queue's driver half, kept here so that `softhca status` can read it. Peers do not.
struct QueueCounters {
  uint32_t requested;
  uint32_t granted;
  std::atomic<uint32_t> head;
  std::atomic<uint32_t> tail;
  Relaxed<uint32_t> peak;
};

enum class Arm : uint8_t { kNone, kSolicited, kAll };

struct alignas(kCacheLine) CqRecord {
  std::atomic<Offset> ring;  // 0 while free
  TaskId task;
  uint32_t index;
  os::FileRef channel;
  bool has_channel;
  bool stamps;
  adapter::Overrun on_overrun;
  uint8_t adapter;
  std::atomic<uint32_t> overruns;
  std::atomic<bool> failed;  // by an injected fault

  struct Notification {
    uint32_t fired;
    uint32_t arm;  // Arm
  };
  alignas(kCacheLine) std::atomic<Notification> notification;
  std::atomic<uint32_t> signalled;  // of the events fired, how many have a token in the channel
  std::atomic<bool> signal_refused;

  alignas(kCacheLine) std::atomic<uint64_t> polled;
  Relaxed<uint32_t> requested;
  Relaxed<uint32_t> granted;
  Relaxed<uint32_t> peak;

  [[nodiscard]] bool survives_overrun() const {
    return !failed && (on_overrun == adapter::Overrun::kDrop || on_overrun == adapter::Overrun::kOverwrite);
  }
};

// Followed by its SGEs.
struct ReceiveWqe {
  uint64_t wr_id;
  uint16_t sge_count;
  uint16_t note;          // the checker's
  uint8_t forced_status;  // an injected fault
  Relaxed<bool> is_lost;  // its completion overran the CQ
};

// A QP's receive queue, or an SRQ.
struct alignas(kCacheLine) ReceiveQueueRecord {
  Relaxed<Offset> wqes;  // 0 while free
  Offset order;          // 0 unless it is a pool; see receive_ring.h
  uint32_t order_mask;
  uint32_t depth;
  uint32_t slots;
  uint32_t stride;
  uint32_t max_sge;
  uint32_t pd;
  uint32_t index;
  TaskId task;  // of an SRQ
  uint8_t adapter;
  bool is_srq;
  Relaxed<bool> failed;  // by an injected fault
  std::atomic<uint32_t> limit;
  std::atomic<uint32_t> limit_events;
  std::atomic<bool> has_returned_wqes;

  alignas(kCacheLine) std::atomic<uint64_t> next;  // the oldest position not taken. In a pool it may be stale
  Relaxed<uint64_t> begun;  // the position of the last WQE that a message has left unfinished, plus 1

  alignas(kCacheLine) std::atomic<uint64_t> posted;
  QueueCounters counters;

  // Throws for a responder that comes back to a queue that has been destroyed.
  [[nodiscard]] Offset first_wqe() const {
    const Offset first = wqes;
    os::require(first != 0, EIO);
    return first;
  }
};

// The events that a QP's record can hold, in the order in which they are told if several are waiting.
inline constexpr std::array kQpEventOrder{IBV_EVENT_COMM_EST, IBV_EVENT_SQ_DRAINED, IBV_EVENT_QP_FATAL,
                                          IBV_EVENT_QP_REQ_ERR, IBV_EVENT_QP_ACCESS_ERR};

// The type of the record through which XRC requests reach an SRQ. Its QP number is the SRQ's number.
constexpr uint8_t kXrcSrq = IBV_QPT_DRIVER;

struct alignas(kCacheLine) QpRecord {
  std::atomic<uint32_t> qp_num;  // 0 while free. Storing it publishes the plain fields
  uint32_t index;
  QpState state;
  TaskId task;
  uint32_t pd;
  uint32_t xrc_domain;
  uint8_t type;
  bool missing_receive_is_fatal;
  bool bad_rkey_terminates;
  bool rubbish_in_undefined;
  bool sl_is_packet_type;
  uint8_t max_carried;     // a SEND of at most so many bytes waits in its completion for the poll
  bool lands_before_rdma;  // but no longer than until the next one-sided request
  Offset recv_cq;
  Offset receives;

  // What ibv_modify_qp sets.
  Relaxed<uint64_t> dgid_prefix;
  Relaxed<uint64_t> dgid_interface;
  Relaxed<uint32_t> dest_qp;
  Relaxed<uint32_t> qkey;
  Relaxed<uint16_t> dlid;
  Relaxed<uint8_t> port;  // into Header::ports
  Relaxed<uint8_t> access;
  Relaxed<uint8_t> mtu;
  Relaxed<uint8_t> min_rnr_timer;
  Relaxed<uint8_t> read_depth;
  Relaxed<Framing> framing;
  Relaxed<bool> global;
  Relaxed<bool> pkey_valid;
  Relaxed<bool> hears_first;  // its requests wait until it is `established`
  Relaxed<bool> is_remote;    // its peer is reached over the wire
  Relaxed<uint32_t> resets;

  // For the owner to act on.
  ResponderField events;  // a bit for each ibv_event_type
  std::atomic<bool> landing_is_wanted;
  std::atomic<bool> turn_was_lost;
  Relaxed<bool> was_sabotaged;  // an injected fault ended it, so what follows is no finding

  // The responder's state between pieces.
  alignas(kCacheLine) ResponderField expected_psn;
  ResponderField placed;
  ResponderField established;
  ResponderField has_heard_neighbour;  // which then is its only responder: packets must not make a second
  ResponderField parked_receive;       // the slot of a receive that is claimed and not complete, plus 1
  ResponderField open_receives;        // not 0 if a claimed receive may lack its completion
  ResponderField has_carried;          // some bytes may be waiting for a poll
  std::atomic<uint64_t> turn;          // see turn.h

  // Who puts carried bytes in place: see landing.h. The positions are the CQ's, plus 1.
  alignas(kCacheLine) std::atomic<uint64_t> carried_taken;  // of the last that the poller has begun with
  std::atomic<uint64_t> carried_placed;                     // of the last that it has finished with
  std::atomic<uint32_t> carried_held;                       // how many it has taken, and not put in place
  ResponderField is_landing;                                // the responder is at it
  std::atomic<uint64_t> carried_landed;                     // of the last that the responder has put in place
  Relaxed<uint64_t> turn_awaited;

  // For `softhca status`.
  alignas(kCacheLine) QueueCounters sends;
  Offset send_cq;
  uint8_t adapter;
  std::array<char, 8> doorbell_name;
  adapter::RegisterClass doorbell_class;
  Relaxed<uint64_t> blueflame_posts;
  Relaxed<uint64_t> plain_doorbells;
  Relaxed<uint64_t> doorbell_locks;
  Relaxed<uint64_t> contended_doorbells;

  void begin_generation(Generation next) {
    // First, since a responder takes its generation from there.
    state.begin(next);
    for (ResponderField* field : {&events, &expected_psn, &placed, &established, &has_heard_neighbour, &parked_receive,
                                  &open_receives, &has_carried, &is_landing})
      field->begin(next);
  }
  void begin_generation() { begin_generation(state.generation() + 1); }

  // On the way to RESET, in a new generation.
  void forget_connection() {
    has_carried = 0;
    is_landing = 0;
    was_sabotaged = false;
    placed = 0;
    resets = resets + 1;
    established = 0;
    has_heard_neighbour = 0;
    hears_first = false;
  }
};

// A QP, and the generation in which a responder has found it.
struct FoundQp {
  QpRecord& record;
  Generation generation = record.state.generation();

  [[nodiscard]] bool is_current() const { return record.state.generation() == generation; }
};

// Records are allocated a page at a time and stay records of their kind, so a stale index is safe to follow.
template <class Record, uint32_t PageRecords>
struct RecordDirectory {
  using Type = Record;
  static constexpr uint32_t kPageRecords = PageRecords;
  static constexpr uint32_t kPages = 4096;
  static constexpr uint32_t kCapacity = kPages * kPageRecords;

  std::array<std::atomic<Offset>, kPages> pages;
};

using RegionDirectory = RecordDirectory<RegionRecord, 4096>;
using QpDirectory = RecordDirectory<QpRecord, 256>;
using CqDirectory = RecordDirectory<CqRecord, 256>;
using ReceiveQueueDirectory = RecordDirectory<ReceiveQueueRecord, 256>;

constexpr uint32_t kAnnouncementSlots = 256;

// See announcement.h.
struct alignas(kCacheLine) AnnouncementSlot {
  std::atomic<uint64_t> word;
  Relaxed<pid_t> thread;
  std::atomic<bool> is_busy;           // with what cannot be taken back
  std::atomic<uint64_t> abandoned_at;  // the epoch
  // An iovec, which the kernel reads from here as a copy begins.
  Relaxed<uintptr_t> copy_address;
  std::atomic<size_t> copy_length;
};

// An XRC receive QP. It belongs to its domain and may outlive its creator, so the fabric keeps it, in no segment.
struct XrcTargetRecord {
  QpRecord qp;  // with no queues
  PortRecord port;
  AnnouncementSlot responder;
  ResponderField parked_srq;  // of the last request, and so of `qp.parked_receive`
  std::array<std::atomic<uint8_t>, IBV_EVENT_WQ_FATAL> events_raised;
  std::array<PortRecord, kMaxPorts> ports;  // its adapter's
  std::atomic<uint32_t> resets;             // of the settings that are in effect; see xrc_settings.h

  void begin_generation(Generation next) {
    qp.begin_generation(next);
    parked_srq.begin(next);
  }
};

// A set of numbers, to which any process may add and which its owner empties.
class SharedSet {
 public:
  static constexpr uint32_t kCapacity = kMaxTasks;

  // Bottom up, and the owner clears top down, so that no bit is stranded below a clear one.
  void add(uint32_t number) {
    set_bit(members_[number / kBits], number);
    set_bit(groups_[number / kBits / kBits], number / kBits);
  }

  // Takes out the numbers below `end`, and perhaps some more, and calls `visit` with each.
  template <class Visit>
  void take_all(size_t end, Visit visit) {
    for (uint32_t top = 0; size_t{top} * kBits * kBits < end; ++top)
      take_bits(groups_[top], top, [&](uint32_t group) { take_bits(members_[group], group, visit); });
  }

 private:
  static constexpr uint32_t kBits = 64;

  static void set_bit(std::atomic<uint64_t>& word, uint32_t number) {
    if (const uint64_t bit = uint64_t{1} << number % kBits; (word & bit) == 0) word |= bit;
  }
  template <class Visit>
  static void take_bits(std::atomic<uint64_t>& word, uint32_t place, Visit visit) {
    if (word == 0) return;
    for (uint64_t bits = word.exchange(0); bits != 0; bits &= bits - 1) visit(place * kBits + std::countr_zero(bits));
  }

  std::array<std::atomic<uint64_t>, kCapacity / kBits / kBits> groups_;
  std::array<std::atomic<uint64_t>, kCapacity / kBits> members_;
};

// Which tasks have something to do.
struct Attention {
  alignas(kCacheLine) std::atomic<bool> any;
  alignas(kCacheLine) std::atomic<uint32_t> sleeps;  // odd while the progress thread sleeps
  std::atomic<uint32_t> woken;                       // the last sleep that somebody ended
  SharedSet tasks;
};

struct RefusalSlot {
  enum class Stage : uint32_t { kFree, kBusy, kFilled };
  std::atomic<Stage> stage;  // changing it hands over the rest
  Refusal refusal;
};

// Packets on the wire, and what became of them.
class WireCounters {
 public:
  enum Kind : uint8_t {
    kSent,
    kReceived,
    kResent,
    kDuplicate,
    kOutOfSequence,
    kForwarded,
    kMalformed,
    kBadCrc,
    kMisaddressed
  };
  static constexpr std::array kNames{"sent",      "received",  "resent",  "duplicate",   "out_of_sequence",
                                     "forwarded", "malformed", "bad_crc", "misaddressed"};

  void add(Kind kind, uint64_t packets = 1) { counts_[kind].fetch_add(packets, std::memory_order_relaxed); }
  uint64_t operator[](size_t kind) const { return counts_[kind].load(std::memory_order_relaxed); }

 private:
  std::array<std::atomic<uint64_t>, kNames.size()> counts_{};
};

// At offset 0.
struct Header {
  uint64_t secret;  // scrambles keys
  bool is_on_wire;  // set before the process has any object
  // It ends when the process calls exec, which keeps the PID. So the kernel's copies name the process by this.
  Relaxed<pid_t> progress_thread;
  // The owner runs the checker, which needs this block. The first two are set before it has a QP.
  bool is_checked;
  os::FileRef ledger;
  alignas(kCacheLine) std::atomic<uint64_t> arrivals;  // counts what has changed its memory with no completion
  std::array<RefusalSlot, 8> refusals;

  // Changes with each revocation and each change to a QP. Until it does, a check that has passed would pass again.
  alignas(kCacheLine) std::atomic<uint64_t> epoch;
  std::atomic<bool> has_adopted_pages;  // which peers copy to without the kernel
  std::atomic<bool> has_abandoned;      // an announcement, at some time
  std::array<AnnouncementSlot, kAnnouncementSlots> announcements;
  std::array<PortRecord, size_t{adapter::kMaxAdapters} * kMaxPorts> ports;
  Attention attention;
  alignas(kCacheLine) SharedSet carrying_cqs;  // the indices of those whose rings may hold carried bytes
  RegionDirectory regions;
  QpDirectory qps;
  CqDirectory cqs;
  ReceiveQueueDirectory receive_queues;

  // Only on the wire.
  std::array<char, 16> netdev;
  alignas(kCacheLine) WireCounters wire;
  alignas(kCacheLine) std::array<std::array<uint16_t, 1 << 12>, 6> key_rounds;  // random; see keys.h
};

// What follows a record, such as a ring's slots or a WQE's SGEs.
template <class T, class Record>
T* trailer(Record& record) {
  return reinterpret_cast<T*>(&record + 1);
}

}  // namespace softhca::device
