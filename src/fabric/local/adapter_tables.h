#pragma once

#include "adapter/table.h"
#include "fabric/local/registry.h"

namespace softhca::fabric {

// An adapter's PBL or MTT and its pool of receive rings, in a file that every process on the adapter maps.
class AdapterTables {
 public:
  using Shapes = std::array<std::optional<adapter::TableShape>, device::kPools>;

  // For an adapter that has just come to life. Under the gate.
  static void create(const Registry& registry, uint32_t slot, const Shapes& shapes);
  // Null if the adapter has no table.
  static std::unique_ptr<AdapterTables> open(const Registry& registry, uint32_t slot);

  AdapterTables(const Registry& registry, const os::Fd& file);

  // 0 if there is no room.
  uint32_t allocate(device::Pool pool, uint64_t entries, ProcessId owner);
  void release(device::Pool pool, uint32_t handle, ProcessId owner);

  // Waits for nobody. Nothing, if the adapter has no such table.
  std::optional<adapter::TableUse> use(device::Pool pool);
  device::Usage usage(device::Pool pool);
  [[nodiscard]] const adapter::TableShape& shape(device::Pool pool) const;

 private:
  struct Header;

  void reclaim_from_the_dead();

  const Registry& registry_;
  os::Window window_;
  Header& header_;
  std::array<std::optional<adapter::Table>, device::kPools> tables_;
};

}  // namespace softhca::fabric
