#pragma once

#include <sys/types.h>

namespace softhca::test {

// Lets the main thread of a stopped child go on until it is about to write to another process, and holds it there for
// as long as this object lives. A signal alone seldom finds it after its checks and before its copy. Where tracing is
// refused, or no such write comes, the child just stays stopped.
class HeldCopy {
 public:
  explicit HeldCopy(pid_t child);
  HeldCopy(const HeldCopy&) = delete;
  HeldCopy& operator=(const HeldCopy&) = delete;
  ~HeldCopy();

  bool is_about_to_write() const;

 private:
  pid_t child_;
  bool is_traced_;
};

}  // namespace softhca::test
