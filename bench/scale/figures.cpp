#include "figures.h"

#include <algorithm>
#include <ctime>

#include "../../examples/loopback.h"
#include "ranks.h"

namespace softhca::bench {
namespace {

template <class Visit>
void for_each_line(const char* path, Visit visit) {
  FILE* file = fopen(path, "re");
  check_created(file, path);
  char* line = nullptr;
  for (size_t room = 0; getline(&line, &room, file) > 0;) visit(line);
  free(line);
  fclose(file);
}

double microseconds_on(clockid_t clock) {
  timespec now{};
  clock_gettime(clock, &now);
  return static_cast<double>(now.tv_sec) * 1e6 + static_cast<double>(now.tv_nsec) / 1e3;
}

}  // namespace

void report(const char* name, double figure) { printf("%s %f\n", name, figure); }

double now_in_microseconds() { return microseconds_on(CLOCK_MONOTONIC); }

double cpu_microseconds() { return microseconds_on(CLOCK_PROCESS_CPUTIME_ID); }

double median(std::vector<double> figures) {
  std::sort(figures.begin(), figures.end());
  return figures[figures.size() / 2];
}

double resident_kib() {
  double total = 0;
  for_each_line("/proc/self/smaps_rollup", [&](const char* line) {
    double kib = 0;
    if (sscanf(line, "Pss_Anon: %lf", &kib) == 1 || sscanf(line, "Pss_Shmem: %lf", &kib) == 1) total += kib;
  });
  expect(total > 0, "Pss_Anon in smaps_rollup");
  return total;
}

size_t count_mappings() {
  constexpr size_t kDefaultMaxMapCount = 65530;
  size_t count = 0;
  for_each_line("/proc/self/maps", [&](const char* /*line*/) { ++count; });
  expect(count <= kDefaultMaxMapCount, "no more mappings than the default vm.max_map_count");
  return count;
}

}  // namespace softhca::bench
