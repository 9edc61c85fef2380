#pragma once

#include <sys/eventfd.h>
#include <sys/wait.h>

#include <csignal>
#include <cstdio>
#include <functional>

#include "support/descriptor.h"
#include "support/wait.h"

namespace softhca::test {

// Forks at once, but runs its body only when `start` or `finish` is called.
class Child {
 public:
  explicit Child(const std::function<void()>& body) {
    std::fflush(stdout);
    pid_ = fork();
    if (pid_ < 0) fail(errno, "fork");
    if (pid_ > 0) return;
    if (readable(go_.get(), 4 * kDeadline)) {
      EXPECT_NO_THROW(body());
    }
    std::fflush(stdout);
    _exit(testing::Test::HasFailure() ? 1 : 0);
  }

  void start() const { eventfd_write(go_.get(), 1); }

  void finish() const {
    start();
    int status = -1;
    if (!eventually([&] { return waitpid(pid_, &status, WNOHANG) == pid_; })) kill(pid_, SIGKILL);
    EXPECT_EQ(status, 0) << "in the child";
  }

 private:
  Descriptor go_{eventfd(0, EFD_CLOEXEC), "eventfd"};
  pid_t pid_;
};

}  // namespace softhca::test
