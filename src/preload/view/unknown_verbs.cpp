#include "preload/view/unknown_verbs.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <string>
#include <vector>

#include "os/error.h"
#include "preload/loaded_library.h"

namespace softhca::preload::view {
namespace {

// These take no device or verbs object, or use only its public fields.
// clang-format off
constexpr std::array<std::string_view, 20> kLeftToStock{
    "ibv_ack_async_event", "ibv_ack_cq_events", "ibv_create_ah_from_wc", "ibv_init_ah_from_wc",
    "ibv_copy_ah_attr_from_kern", "ibv_copy_path_rec_from_kern", "ibv_copy_path_rec_to_kern",
    "ibv_copy_qp_attr_from_kern", "ibv_dofork_range", "ibv_dontfork_range", "ibv_get_sysfs_path", "ibv_read_sysfs_file",
    "ibv_event_type_str", "ibv_node_type_str", "ibv_port_state_str", "ibv_wc_status_str",
    "ibv_rate_to_mbps", "ibv_rate_to_mult", "mbps_to_ibv_rate", "mult_to_ibv_rate"};
// clang-format on

// The dynamic symbols of a loaded library.
class SymbolTable : public LoadedLibrary {
 public:
  using LoadedLibrary::LoadedLibrary;

  // The functions whose default version is one of rdma-core's public ones.
  [[nodiscard]] std::vector<std::string_view> public_verbs() const {
    const auto* symbols = table<ElfW(Sym)>(DT_SYMTAB);
    const auto* versions = table<ElfW(Versym)>(DT_VERSYM);
    std::vector<std::string_view> names;
    for (uint32_t index = 0, end = versions == nullptr ? 0 : count(); index < end; ++index) {
      const ElfW(Sym)& symbol = symbols[index];
      if (symbol.st_shndx == SHN_UNDEF || ELF64_ST_TYPE(symbol.st_info) != STT_FUNC) continue;
      const std::string_view version = version_name(versions[index]);
      if (version.starts_with("IBVERBS_") && !version.starts_with("IBVERBS_PRIVATE")) {
        names.emplace_back(table<char>(DT_STRTAB) + symbol.st_name);
      }
    }
    return names;
  }

 private:
  // Only the hash table tells. In GNU's, the last symbol ends the chain of the highest bucket.
  [[nodiscard]] uint32_t count() const {
    if (const auto* plain = table<uint32_t>(DT_HASH)) return plain[1];
    const auto* header = table<uint32_t>(DT_GNU_HASH);
    const uint32_t first_hashed = header[1];
    const uint32_t* buckets = header + 4 + header[2] * (sizeof(ElfW(Addr)) / sizeof(uint32_t));
    const uint32_t* chains = buckets + header[0];
    uint32_t last = *std::max_element(buckets, chains);
    if (last < first_hashed) return 0;
    while ((chains[last - first_hashed] & 1U) == 0) ++last;
    return last + 1;
  }

  // Empty for a version that is not the default, whose number has its top bit set.
  [[nodiscard]] std::string_view version_name(ElfW(Versym) number) const {
    for (const char* at = table<char>(DT_VERDEF); at != nullptr;) {
      const auto& version = *reinterpret_cast<const ElfW(Verdef)*>(at);
      if (version.vd_ndx == number) {
        return table<char>(DT_STRTAB) + reinterpret_cast<const ElfW(Verdaux)*>(at + version.vd_aux)->vda_name;
      }
      at = version.vd_next == 0 ? nullptr : at + version.vd_next;
    }
    return "";
  }
};

struct LoadedVerbs {
  std::vector<std::string_view> ours;
  std::vector<std::pair<std::string, std::string>> stock;  // each verb's library, and its name
};

// Copies the names, since another thread may unload their library once the loader's lock is released.
int collect_verbs(dl_phdr_info* object, size_t /*size*/, void* result) noexcept {
  auto& loaded = *static_cast<LoadedVerbs*>(result);
  const SymbolTable symbols(*object);
  try {
    if (symbols.is_ours()) loaded.ours = symbols.public_verbs();
    if (!symbols.is_named("libibverbs")) return 0;
    for (const std::string_view name : symbols.public_verbs()) loaded.stock.emplace_back(symbols.path(), name);
  } catch (const std::bad_alloc&) {
    return -1;
  }
  return 0;
}

}  // namespace

void warn_of_unknown_verbs() {
  static std::atomic<bool> said;
  LoadedVerbs loaded;
  if (said || dl_iterate_phdr(collect_verbs, &loaded) != 0) return;
  std::vector<std::string_view> known = loaded.ours;
  known.insert(known.end(), kLeftToStock.begin(), kLeftToStock.end());
  std::string library;
  std::string unknown;
  for (const auto& [path, name] : loaded.stock) {
    if (std::find(known.begin(), known.end(), name) != known.end()) continue;
    if (library.empty()) library = path;
    if (path == library) unknown.append(unknown.empty() ? "" : ", ").append(name);
  }
  if (unknown.empty() || said.exchange(true)) return;
  os::warn(
      fmt::format("{:?} has verbs that softhca does not know, and a call to one may crash: {}; use a newer softhca "
                  "or an older rdma-core",
                  library, unknown));
}

}  // namespace softhca::preload::view
