#include "preload/ucma/imports.h"

#include <sys/mman.h>

#include <atomic>

#include "os/error.h"
#include "os/pages.h"
#include "preload/loaded_library.h"
#include "preload/ucma/descriptors.h"

namespace softhca::preload::ucma {
namespace {

// Builds against a glibc before 2.33, as conda's are, pass the struct's version first.
int versioned_fstat(int /*version*/, int fd, struct stat* status) { return examine_descriptor(fd, status); }

void* replacement(std::string_view name) {
  if (name == "open" || name == "open64" || name == "__open_2" || name == "__open64_2")
    return reinterpret_cast<void*>(open_descriptor);
  if (name == "fstat" || name == "fstat64") return reinterpret_cast<void*>(examine_descriptor);
  if (name == "__fxstat" || name == "__fxstat64") return reinterpret_cast<void*>(versioned_fstat);
  if (name == "pthread_cond_wait") return reinterpret_cast<void*>(wait_on_condition);
  if (name == "write") return reinterpret_cast<void*>(write_descriptor);
  return name == "close" ? reinterpret_cast<void*>(close_descriptor) : nullptr;
}

bool replace(const LoadedLibrary& library, uintptr_t address, void* function) {
  const std::atomic_ref slot(*os::pointer_to<void*>(address));
  if (slot == function) return true;
  // The loader makes the whole pages of this segment read-only.
  const ElfW(Phdr)* relro = library.segment(PT_GNU_RELRO);
  const uintptr_t start = relro == nullptr ? 0 : library.base() + relro->p_vaddr;
  const bool is_protected =
      relro != nullptr && address >= start && address < os::round_down(start + relro->p_memsz, os::page_size());
  const os::Range page = os::Range{address, address + sizeof function}.touched_pages();
  if (is_protected && !os::protect_pages(page, PROT_READ | PROT_WRITE)) return false;
  slot = function;
  return !is_protected || os::protect_pages(page, PROT_READ);
}

// The loader's lock keeps two threads from protecting one page against each other.
int redirect_library(dl_phdr_info* object, size_t /*size*/, void* /*unused*/) noexcept {
  const LoadedLibrary library(*object);
  if (!library.is_named("librdmacm")) return 0;
  // A build with -fno-plt calls through the second table.
  for (const auto& [table, size] : {std::pair{DT_JMPREL, DT_PLTRELSZ}, {DT_RELA, DT_RELASZ}}) {
    for (const ElfW(Rela) & entry :
         std::span(library.table<ElfW(Rela)>(table), library.value(size) / sizeof(ElfW(Rela)))) {
      const ElfW(Sym)& symbol = library.table<ElfW(Sym)>(DT_SYMTAB)[ELF64_R_SYM(entry.r_info)];
      void* function = replacement(library.table<char>(DT_STRTAB) + symbol.st_name);
      if (function != nullptr && !replace(library, library.base() + entry.r_offset, function)) return errno;
    }
  }
  return 0;
}

}  // namespace

void redirect_imports() {
  errno = dl_iterate_phdr(redirect_library, nullptr);
  if (errno != 0) os::fail_setup("cannot put the connection manager under librdmacm");
}

}  // namespace softhca::preload::ucma
