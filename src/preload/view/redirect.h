// From a path of the view to one that the kernel knows.
#pragma once

#include "preload/view/paths.h"

namespace softhca::preload::view {

enum class Use { kExamine, kEnter, kRead, kWrite };

// Whether a link at the end of the path is followed.
enum class Last { kFollow, kKeep };

class Redirection {
 public:
  Redirection(const char* path, Use use, Last last) noexcept;
  Redirection(const Redirection&) = delete;
  Redirection& operator=(const Redirection&) = delete;
  ~Redirection();

  // Null, with errno set, if the call must fail.
  [[nodiscard]] const char* path() const { return found_ ? path_.data() : nullptr; }
  // Then path() is a link in /proc, which the call must follow.
  [[nodiscard]] bool is_live() const { return live_file_ >= 0; }

 private:
  PathBuffer path_;
  int live_file_ = -1;
  bool found_ = false;
};

// Follows the view's links. The result is a canonical path of the view, or else the real path at which it was left.
// False, with errno set, on failure.
bool follow_links(const char* path, PathBuffer& result) noexcept;

}  // namespace softhca::preload::view
