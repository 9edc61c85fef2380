#pragma once

#include "fabric/local/adapter_tables.h"
#include "fabric/local/member_socket.h"

namespace softhca::fabric {

// An adapter lives while some live member has a binding to it. Nothing else records that it exists.
class LocalAdapter final : public device::Adapter {
 public:
  LocalAdapter(Registry& registry, MemberSocket& socket, ProcessId self, uint32_t position,
               const adapter::ResolvedAdapter& model, const std::string& node);
  LocalAdapter(const LocalAdapter&) = delete;
  LocalAdapter& operator=(const LocalAdapter&) = delete;
  ~LocalAdapter() override { binding_.adapter = 0; }

  [[nodiscard]] uint16_t lid(uint32_t port) const override { return registry_.lid(slot_, port); }
  [[nodiscard]] device::PortId port_id(uint32_t port) const override { return registry_.port_id(slot_, port); }
  bool take(device::Resource resource) override;
  void give_back(device::Resource resource) noexcept override { --binding_.held[static_cast<size_t>(resource)]; }
  uint32_t allocate(device::Pool pool, uint64_t entries) override { return tables_->allocate(pool, entries, self_); }
  void release(device::Pool pool, uint32_t handle) noexcept override { tables_->release(pool, handle, self_); }
  void fail() override;
  [[nodiscard]] bool failed() const override { return registry_.adapter(slot_).failed; }

 private:
  void bring_to_life(uint64_t guid, const adapter::ResolvedAdapter& model, const std::string& node);

  Registry& registry_;
  MemberSocket& socket_;
  ProcessId self_;
  Binding& binding_;
  uint32_t slot_ = 0;
  std::unique_ptr<AdapterTables> tables_;
};

// How much of a resource all live members hold together.
uint64_t total_held(const Registry& registry, uint32_t adapter_slot, device::Resource resource);

// By slot.
std::vector<bool> live_adapters(const Registry& registry);

}  // namespace softhca::fabric
