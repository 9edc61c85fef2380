#include "device/process.h"

#include "device/context.h"
#include "os/memlock.h"
#include "os/tools.h"

namespace softhca::device {
namespace {

std::optional<uint64_t> memlock_limit(const adapter::MemlockSetting& setting) {
  return setting.inherit ? os::memlock_limit() : setting.bytes;
}

}  // namespace

Process::Process(std::unique_ptr<Fabric> fabric, adapter::MemlockSetting memlock)
    : fabric_(std::move(fabric)),
      host_(fabric_->self()),
      regions_(host_, arena(), host_.header().regions, quarantine_),
      qps_(host_, arena(), host_.header().qps, quarantine_),
      cqs_(host_, arena(), host_.header().cqs, quarantine_),
      receive_queues_(host_, arena(), host_.header().receive_queues, quarantine_),
      memlock_(memlock),
      progress_(*fabric_,
                [this] {
                  for (const auto& context : contexts_) context->notice_changes();
                  if (after_sleep_ != nullptr) after_sleep_->attend();
                }),
      id_(host_.id()) {
  if (os::under_tsan()) verbs_need_care = true;
  fabric_->start(*this);
  task_.start(*this);
  live_ = this;
  notify(&Observer::on_join, *this);
}

Process::~Process() {
  task_.stop();
  live_ = nullptr;
  // The thread uses members that go before it would.
  progress_.stop();
  fabric_->stop();
}

void Process::attend() {
  for (const auto& context : contexts_) context->notice_changes();
  notify(&Observer::on_tick, *this);
}

void Process::review_connections() {
  wants_review_ = true;
  host_.call_attention();
}

void Process::report_refusals() const {
  using Stage = RefusalSlot::Stage;
  if (!host_.header().is_checked) return;
  for (RefusalSlot& slot : host_.header().refusals) {
    if (Stage filled = Stage::kFilled; !slot.stage.compare_exchange_strong(filled, Stage::kBusy)) continue;
    const Refusal refusal = slot.refusal;
    slot.stage = Stage::kFree;
    notify(&Observer::on_refused_peer, refusal);
  }
}

std::shared_ptr<Adapter> Process::open_adapter(const Device& device) {
  std::weak_ptr<Adapter>& known = adapters_[device.position()];
  if (auto adapter = known.lock()) return adapter;
  std::shared_ptr<Adapter> adapter = fabric_->open_adapter(device.position(), device.model());
  for (uint32_t port = 1; port <= device.profile().ports.count; ++port) {
    PortRecord& record = host_.header().ports.at(port_index(device, port));
    record.lid = adapter->lid(port);
    record.id = adapter->port_id(port);
    record.gid_count = 0;
    for (const adapter::GidEntry& entry : device.gids(port)) {
      record.gids.at(record.gid_count) = std::bit_cast<Gid>(entry.gid);
      record.framings.at(record.gid_count++) = device.framing(entry);
    }
  }
  known = adapter;
  return adapter;
}

Context& Process::open(Device& device) {
  auto context = std::make_unique<Context>(*this, device, open_adapter(device));
  notify(&Observer::on_opened, *context);
  const auto paused = progress_.pause();
  return *contexts_.emplace_back(std::move(context));
}

void Process::close(Context& context) {
  std::unique_ptr<Context> closed;
  const auto paused = progress_.pause();
  const auto place =
      std::find_if(contexts_.begin(), contexts_.end(), [&](auto& open) { return open.get() == &context; });
  closed = std::move(*place);
  contexts_.erase(place);
}

void Process::await_announcers(Subject subject) const {
  begin_epoch();
  device::await_announcers(host_.header(), subject, agent());
}

void Process::lock_pages(uint64_t pages) {
  const uint64_t before = locked_pages_.fetch_add(pages);
  if (const int error = adapter::check_memlock(memlock_limit(memlock_), before, pages)) {
    unlock_pages(pages);
    throw Shortage(error,
                   {.wanted = pages,
                    .usage = {memlock_limit(memlock_).value_or(0) / adapter::kPageBytes, before, {{id_, before}}}});
  }
}

void Process::abandon_in_child() {
  abandoned_ = true;
  verbs_need_care = true;
  live_ = nullptr;
  fabric_->after_fork_in_child();
}

}  // namespace softhca::device
