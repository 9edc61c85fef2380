#pragma once

#include <gtest/gtest.h>

#include <functional>
#include <string>

namespace softhca::test {

// Whether `act` prints those words on standard error.
inline testing::AssertionResult says(const char* words, const std::function<void()>& act) {
  testing::internal::CaptureStderr();
  act();
  const std::string said = testing::internal::GetCapturedStderr();
  return testing::AssertionResult(said.find(words) != std::string::npos) << "wanted " << words << ", got: " << said;
}

}  // namespace softhca::test
