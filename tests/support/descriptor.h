#pragma once

#include <unistd.h>

#include "support/verbs.h"

namespace softhca::test {

class Descriptor {
 public:
  Descriptor(int number, const char* step) : number_(number) {
    if (number < 0) fail(errno, step);
  }
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;
  ~Descriptor() { close(number_); }

  int get() const { return number_; }

 private:
  int number_;
};

}  // namespace softhca::test
