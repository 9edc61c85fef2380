#include <gtest/gtest.h>

#include "support/control.h"

// Weak, so that a program that is not a list of tests can have its own.
[[gnu::weak]] int main(int argc, char** argv) {  // NOLINT(bugprone-exception-escape): that fails the test
  if (argc == 2 && argv[1] == softhca::test::kPeerArgument) return softhca::test::serve_as_peer();
  testing::InitGoogleTest(&argc, argv);
  return RUN_ALL_TESTS();
}
