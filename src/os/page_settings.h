// What mlock, madvise and their like have set for a mapping. A mapping that takes its place has none of it.
#pragma once

#include <map>
#include <optional>

#include "os/pages.h"

namespace softhca::os {

class PageSettings {
 public:
  // Of the mapping that holds `address`. Nothing if /proc does not tell. It takes time for each resident page below.
  static std::optional<PageSettings> at(uintptr_t address);
  // Of each mapping that overlaps the range, by the mapping's end.
  static std::map<uintptr_t, PageSettings> within(Range range);

  [[nodiscard]] bool are_default() const { return known_ == 0 && !has_others_; }
  // Sets those that a call can set.
  void apply_to(Range pages) const;

 private:
  uint32_t known_ = 0;
  bool has_others_ = false;
};

}  // namespace softhca::os
