// A library in this process, as its dynamic section describes it.
#pragma once

#include <link.h>

#include <span>
#include <string_view>

namespace softhca::preload {

class LoadedLibrary {
 public:
  explicit LoadedLibrary(const dl_phdr_info& object) : object_(object) {
    if (const ElfW(Phdr)* header = segment(PT_DYNAMIC))
      dynamic_ = reinterpret_cast<const ElfW(Dyn)*>(base() + header->p_vaddr);
  }

  [[nodiscard]] ElfW(Addr) base() const { return object_.dlpi_addr; }
  [[nodiscard]] std::string_view path() const { return object_.dlpi_name; }
  [[nodiscard]] bool is_ours() const { return dynamic_ == _DYNAMIC; }
  // By how its file's name starts: Python wheels rename their copy to libNAME-HASH.so.
  [[nodiscard]] bool is_named(std::string_view name) const {
    return path().substr(path().rfind('/') + 1).starts_with(name);
  }

  [[nodiscard]] const ElfW(Phdr) * segment(ElfW(Word) type) const {
    for (const ElfW(Phdr) & header : std::span(object_.dlpi_phdr, object_.dlpi_phnum)) {
      if (header.p_type == type) return &header;
    }
    return nullptr;
  }

  // 0 if there is no such entry.
  [[nodiscard]] ElfW(Addr) value(ElfW(Sxword) tag) const {
    for (const ElfW(Dyn)* entry = dynamic_; entry != nullptr && entry->d_tag != DT_NULL; ++entry) {
      if (entry->d_tag == tag) return entry->d_un.d_ptr;
    }
    return 0;
  }

  template <class Item>
  [[nodiscard]] const Item* table(ElfW(Sxword) tag) const {
    // The loader has turned some of the offsets into addresses.
    const ElfW(Addr) place = value(tag);
    return reinterpret_cast<const Item*>(place != 0 && place < base() ? base() + place : place);
  }

 private:
  const dl_phdr_info& object_;
  const ElfW(Dyn) * dynamic_ = nullptr;
};

}  // namespace softhca::preload
