#pragma once

#include <sstream>
#include <stdexcept>
#include <string>

namespace softhca::test {

template <typename... Words>
std::string sentence(const Words&... words) {
  std::ostringstream text;
  (text << ... << words);
  return text.str();
}

// Ends the round at the first thing that is wrong, since all that follows would be wrong too.
template <typename... Words>
void insist(bool holds, const Words&... complaint) {
  if (!holds) throw std::runtime_error(sentence(complaint...));
}

}  // namespace softhca::test
