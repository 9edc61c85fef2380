#include "report/helper.h"

#include <dlfcn.h>

#include "os/error.h"

namespace softhca::report {
namespace {

Helper load_helper() {
  Dl_info own{};
  dladdr(reinterpret_cast<void*>(load_helper), &own);
  const std::string path = own.dli_fname;
  void* library = dlopen((path.substr(0, path.rfind('/') + 1) + SOFTHCA_HELPER).c_str(), RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) throw os::SetupError(ENOENT, std::string("stacks need libdw and libxxhash: ") + dlerror());
  return {reinterpret_cast<decltype(Helper::symbolize)>(dlsym(library, "softhca_symbolize")),
          reinterpret_cast<decltype(Helper::hash)>(dlsym(library, "softhca_hash"))};
}

}  // namespace

const Helper& helper() {
  static const Helper loaded = load_helper();
  return loaded;
}

}  // namespace softhca::report
