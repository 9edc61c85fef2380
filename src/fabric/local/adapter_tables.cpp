#include "fabric/local/adapter_tables.h"

#include <fcntl.h>

#include <mutex>
#include <span>

namespace softhca::fabric {

struct AdapterTables::Header {
  os::RobustMutex mutex;  // processes allocate concurrently. The tables repair themselves after a holder's death
  std::array<adapter::TableShape, device::kPools> shapes;
  std::array<uint64_t, device::kPools> offsets;  // 0 for a table that the adapter lacks
  std::array<ProcessId, kMaxMembers> owners;     // by slot: who may have entries
};

namespace {

std::string path_of(const Registry& registry, uint32_t slot) {
  return registry.directory().file(std::string(Directory::kAdapterPrefix) + std::to_string(slot));
}

}  // namespace

void AdapterTables::create(const Registry& registry, uint32_t slot, const Shapes& shapes) {
  const std::string path = path_of(registry, slot);
  unlink(path.c_str());
  Header header{};
  uint64_t size = sizeof header;
  for (size_t pool = 0; pool < device::kPools; ++pool) {
    if (!shapes[pool]) continue;
    header.shapes[pool] = *shapes[pool];
    header.offsets[pool] = os::round_up(size, os::kCacheLine);
    size = header.offsets[pool] + adapter::Table::bytes_needed(*shapes[pool]);
  }
  if (size == sizeof header) return;
  const os::Fd file(::open(path.c_str(), O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, S_IRUSR | S_IWUSR));
  if (!file || !os::resize_file(file.get(), size) ||
      !os::write_at(file.get(), 0, os::address_of(&header), sizeof header)) {
    os::fail_setup("cannot create " + path);
  }
  const os::Window window(file.get(), 0, sizeof header);
  reinterpret_cast<Header*>(window.data())->mutex.initialise();
}

std::unique_ptr<AdapterTables> AdapterTables::open(const Registry& registry, uint32_t slot) {
  const os::Fd file(::open(path_of(registry, slot).c_str(), O_RDWR | O_NOFOLLOW | O_CLOEXEC));
  if (!file && errno == ENOENT) return nullptr;
  os::require(os::file_size(os::checked(file.get())) >= sizeof(Header), EIO);
  return std::make_unique<AdapterTables>(registry, file);
}

AdapterTables::AdapterTables(const Registry& registry, const os::Fd& file)
    : registry_(registry),
      window_(file.get(), 0, os::file_size(file.get())),
      header_(*reinterpret_cast<Header*>(window_.data())) {
  for (size_t pool = 0; pool < device::kPools; ++pool) {
    const uint64_t offset = header_.offsets[pool];
    if (offset == 0) continue;
    os::require(offset + adapter::Table::bytes_needed(header_.shapes[pool]) <= window_.range().size(), EIO);
    tables_[pool].emplace(header_.shapes[pool], window_.data() + offset);
  }
}

void AdapterTables::reclaim_from_the_dead() {
  for (ProcessId& owner : std::span(header_.owners.data(), registry_.places_used())) {
    if (owner == 0 || !registry_.is_gone(owner)) continue;
    for (std::optional<adapter::Table>& table : tables_) {
      if (table) table->release_all(owner);
    }
    owner = 0;
  }
}

uint32_t AdapterTables::allocate(device::Pool pool, uint64_t entries, ProcessId owner) {
  const std::lock_guard lock(header_.mutex);
  reclaim_from_the_dead();
  header_.owners[slot_of(owner)] = owner;
  return tables_[static_cast<size_t>(pool)].value().allocate(entries, owner).value_or(0);
}

void AdapterTables::release(device::Pool pool, uint32_t handle, ProcessId owner) {
  const std::lock_guard lock(header_.mutex);
  tables_[static_cast<size_t>(pool)]->release(handle, owner);
}

std::optional<adapter::TableUse> AdapterTables::use(device::Pool pool) {
  if (const std::unique_lock lock(header_.mutex, std::try_to_lock); lock) reclaim_from_the_dead();
  const std::optional<adapter::Table>& table = tables_[static_cast<size_t>(pool)];
  return table ? std::optional(table->use()) : std::nullopt;
}

device::Usage AdapterTables::usage(device::Pool pool) {
  const std::lock_guard lock(header_.mutex);
  const adapter::Table& table = tables_[static_cast<size_t>(pool)].value();
  device::Usage usage{table.use().entries, table.use().used};
  for (const ProcessId owner : std::span(header_.owners.data(), registry_.places_used())) {
    if (owner != 0) usage.holders.emplace_back(owner, table.held_by(owner));
  }
  return usage;
}

const adapter::TableShape& AdapterTables::shape(device::Pool pool) const {
  return header_.shapes[static_cast<size_t>(pool)];
}

}  // namespace softhca::fabric
