// What the device needs from the room above it: membership, addresses, and a way to move requests.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "device/host.h"
#include "os/arena.h"
#include "os/clock.h"

namespace softhca::device {

class Process;

// What ibv_modify_qp tells the requester.
struct RequesterAttributes {
  Envelope envelope;  // for UD, only the QP's own part
  uint32_t psn;
  uint8_t timeout;
  uint8_t retry_count;
  uint8_t rnr_retry;
  uint8_t read_depth;
};

// A QP's requests that have not completed, for a link that has many of them under way. The oldest is at position 0.
class Backlog {
 public:
  [[nodiscard]] virtual const RequesterAttributes& terms() const = 0;
  // Takes that request up. Null if there is none, or if it may not begin yet.
  virtual const Operation* take_up(uint32_t position, bool fetch_is_unfinished) = 0;
  // Reads its bytes from `offset` on, or stores those that it has fetched. False if its own buffers are at fault.
  virtual bool copy(uint32_t position, uint32_t offset, std::span<std::byte> bytes) = 0;
  virtual void attend_at(os::Instant when) = 0;

 protected:
  ~Backlog() = default;
};

// Carries one QP's requests, one piece at a time. Calls are made under the QP's send lock, and none of them waits.
class Link {
 public:
  virtual ~Link() = default;

  // Does ahead of time whatever reaching that QP takes.
  virtual void prepare(const Envelope& envelope) = 0;

  // After Verdict::kPending or kInFlight the next call repeats the request, unless it is abandoned.
  virtual Reply transmit(const Request& request) = 0;
  virtual void abandon() = 0;
  // Does what transmit would with a whole WRITE, READ or SEND of a connected QP, whose bytes are at one address, if a
  // Circuit can. False if it has not, which leaves the request to transmit.
  virtual bool relay(const RequesterAttributes& terms, const Operation& operation, uintptr_t bytes) = 0;
  // The envelope may have changed.
  virtual void close_circuit() = 0;
  // The process that the last request went to; 0 if it is not in sight.
  [[nodiscard]] virtual pid_t last_pid() const = 0;

  // Calls `visit`, announced, with the record that has that number. Not if it cannot be reached.
  virtual void visit(uint32_t qp_num, const std::function<void(Host&, QpRecord&)>& visit) = 0;
};

enum class Resource : uint8_t { kPd, kKey, kCq, kQp, kSrq, kAh, kWindow, kDeviceMemory };
constexpr size_t kResources = 8;

enum class Pool : uint8_t { kTranslation, kReceiveRings };
constexpr size_t kPools = 2;

// Of a limit or a table.
struct Usage {
  uint64_t size;
  uint64_t used;
  std::vector<std::pair<ProcessId, uint64_t>> holders;
};

enum class Outage : uint8_t {
  kLinkDown,
  kCutOff,  // the port stays up, and reaches nobody
  kCutFromOtherNodes,
};

struct LinkState {
  uint32_t times_down;
  os::Instant down_until;

  [[nodiscard]] bool is_down() const { return times_down != 0 && os::Clock::now() < down_until; }
};

// A share in something of an adapter's that lasts while any live process has one.
class Hold {
 public:
  virtual ~Hold() = default;
  [[nodiscard]] virtual uint32_t number() const = 0;
};

class XrcTargetHold : public Hold {
 public:
  [[nodiscard]] virtual XrcTargetRecord& record() const = 0;
  // Gives up the share, unless it is the last. Then the target's number is revoked, and the record stays the caller's.
  virtual bool leave_unless_last() = 0;
  virtual void publish_events() = 0;
};

struct Inode {
  uint64_t device;
  uint64_t number;
};

// This process's hold on an adapter, whose limits and tables it shares with every other process that has it open.
class Adapter {
 public:
  virtual ~Adapter() = default;

  // Ports count from 1.
  [[nodiscard]] virtual uint16_t lid(uint32_t port) const = 0;
  [[nodiscard]] virtual PortId port_id(uint32_t port) const = 0;

  // False if all processes together would then have more than the adapter allows.
  virtual bool take(Resource resource, uint32_t amount) = 0;
  virtual void give_back(Resource resource, uint32_t amount) noexcept = 0;

  // Returns a handle, or 0 if there is no room.
  virtual uint32_t allocate(Pool pool, uint64_t entries) = 0;
  virtual void release(Pool pool, uint32_t handle) noexcept = 0;
  virtual Usage usage(Resource resource) = 0;
  virtual Usage usage(Pool pool) = 0;

  // Each throws as its verb would fail.
  virtual std::unique_ptr<Hold> attach(const Gid& group, uint32_t qp_num) = 0;
  // Without a file the domain is a new one. `flags` are open's.
  virtual std::unique_ptr<Hold> open_xrc_domain(std::optional<Inode> file, int flags) = 0;
  // Without a number the target is a new one, in RESET.
  virtual std::unique_ptr<XrcTargetHold> open_xrc_target(uint32_t domain, std::optional<uint32_t> qp_num) = 0;
  // It changes, and the holders are woken, whenever one of the adapter's XRC targets has an event.
  [[nodiscard]] virtual uint32_t xrc_events() const = 0;

  // A catastrophic error. It lasts until every process has let go.
  virtual void fail() = 0;
  [[nodiscard]] virtual bool failed() const = 0;

  // For every process on the adapter. It replaces an earlier outage of that kind, so the present moment ends one.
  virtual void interrupt(uint32_t port, Outage outage, os::Instant until) = 0;
  [[nodiscard]] virtual LinkState link_state(uint32_t port) const = 0;
};

// Who is still there.
class Membership {
 public:
  // Whether the process answers. It costs no system call.
  [[nodiscard]] virtual bool is_alive(ProcessId process) const = 0;
  // Stronger than not being alive: none of its threads will run another instruction.
  [[nodiscard]] virtual bool is_gone(ProcessId process) const = 0;
  [[nodiscard]] virtual std::string describe(ProcessId process) const = 0;
  // As this process's PID namespace numbers it; 0 if it is not visible from here.
  [[nodiscard]] virtual pid_t pid_of(ProcessId process) const = 0;

 protected:
  ~Membership() = default;
};

// Whoever runs a responder or adds a completion: the requester's process, or the QP's owner on its behalf.
struct Agent {
  ProcessId id;
  const Membership& members;
};

class Fabric {
 public:
  virtual ~Fabric() = default;

  virtual Host& self() = 0;
  virtual os::Arena& arena() = 0;
  [[nodiscard]] virtual const Membership& members() const = 0;

  // Called by the progress thread, first and last: the process is alive for as long as that thread runs.
  virtual void join() noexcept = 0;
  virtual void leave() = 0;
  virtual void sleep(os::Instant deadline) = 0;
  // After each sleep.
  virtual void read_messages() = 0;
  // Whenever attention has been called.
  virtual void serve() = 0;

  // `position` is the adapter's place in this process's device list.
  virtual std::unique_ptr<Adapter> open_adapter(uint32_t position, const adapter::ResolvedAdapter& model) = 0;

  virtual uint32_t bind_qp(uint32_t index) = 0;
  virtual void unbind_qp(uint32_t qp_num) noexcept = 0;
  // One that stays within the host.
  virtual std::unique_ptr<Link> create_link() = 0;
  virtual std::unique_ptr<Link> create_link_for(QpRecord& /*qp*/, Backlog& /*backlog*/) { return create_link(); }

  // The rest of this block is for a fabric that reaches other hosts, whose requests arrive as packets.
  // Between these two it may use the process.
  virtual void start(Process& /*process*/) {}
  virtual void stop() {}
  // For a poller that has found nothing. The second call is made under the work lock.
  virtual bool has_packets() { return false; }
  virtual void take_packets() {}
  // If so, the progress thread wakes within milliseconds anyway, and timers need not wake it.
  [[nodiscard]] virtual bool is_left_to_pollers() const { return false; }
  // The program has armed a CQ, and so may stop polling.
  virtual void expect_sleep() {}
  // Under the work lock.
  virtual void before_exit() {}
  // Has the group's packets from other hosts delivered to that QP.
  virtual std::unique_ptr<Hold> join_group(const Gid& /*group*/, uint32_t /*qp_num*/) { return nullptr; }

  // Throws EFAULT unless the memory is mapped with those rights. Returns the size of the pages behind it.
  virtual size_t check_memory(os::Range range, bool write) = 0;
  // Each region's memory is exposed while peers may touch it. No deferred work may run during either call.
  virtual std::vector<Extent> expose(os::Range range, bool peers_have_access) = 0;
  virtual void withdraw(os::Range range) = 0;

  // The child is no member. It gives up whatever would keep the parent's place, or share the parent's memory.
  virtual void before_fork() = 0;
  virtual void after_fork_in_parent() = 0;
  virtual void after_fork_in_child() = 0;
};

}  // namespace softhca::device
