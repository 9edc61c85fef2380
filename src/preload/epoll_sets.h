#pragma once

#include <vector>

namespace softhca::preload {

// An epoll set watches a file and not its number, and a fork shares the set. So a child that has put files of its own
// under the `replaced` numbers needs its own copy of each set that watches one. Called before the child has threads.
void copy_epoll_sets_watching(std::vector<int> replaced);

}  // namespace softhca::preload
