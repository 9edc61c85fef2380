// Preloaded behind softhca's hooks, it lets a test act between the kernel's mremap and the hook's next step.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stddef.h>

void (*after_mremap)(void);

void* mremap(void* address, size_t length, size_t new_length, int flags, void* to) {
  __typeof__(&mremap) next = (__typeof__(&mremap))dlsym(RTLD_NEXT, "mremap");
  void* result = next(address, length, new_length, flags, to);
  if (after_mremap != NULL) after_mremap();
  return result;
}
