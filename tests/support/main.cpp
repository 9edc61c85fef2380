#include <gtest/gtest.h>

#include "support/control.h"

int main(int argc, char** argv) {
  if (argc == 2 && argv[1] == softhca::test::kPeerArgument) return softhca::test::serve_as_peer();
  testing::InitGoogleTest(&argc, argv);
  return RUN_ALL_TESTS();
}
