#include "report/helper.h"

#include "os/module.h"

namespace softhca::report {
namespace {

Helper load_helper() {
  const os::Module module(SOFTHCA_HELPER, "stacks need libdw and libxxhash");
  return {module.find<std::remove_pointer_t<decltype(Helper::symbolize)>>("softhca_symbolize"),
          module.find<std::remove_pointer_t<decltype(Helper::hash)>>("softhca_hash")};
}

}  // namespace

const Helper& helper() {
  static const Helper loaded = load_helper();
  return loaded;
}

}  // namespace softhca::report
