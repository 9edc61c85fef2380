// Processes that work in step, and tell each other what they must through memory that is no part of the adapter.
#pragma once

#include <pthread.h>
#include <sys/mman.h>

#include <cstddef>
#include <functional>
#include <span>

namespace softhca::bench {

// Ends the run with a message unless `holds`.
void expect(bool holds, const char* what);

// Pins the calling thread of a rank to one of the cores that the run was given, counting round them.
void take_core(size_t index);

// Zeroed pages, which last as long as the process. `sharing` is MAP_SHARED or MAP_PRIVATE.
void* map_zeroes(size_t bytes, int sharing);

// For all ranks of a later `Ranks::run`.
template <class T>
std::span<T> shared_array(size_t count) {
  return {static_cast<T*>(map_zeroes(count * sizeof(T), MAP_SHARED)), count};
}

class Ranks {
 public:
  explicit Ranks(unsigned count);

  // Forks the ranks and waits for them. If one fails, this process exits and the others die with it.
  void run(const std::function<void(unsigned rank)>& work) const;
  // Sleeps until every rank has called it.
  void meet() const;

 private:
  unsigned count_;
  pthread_barrier_t* barrier_;
};

}  // namespace softhca::bench
