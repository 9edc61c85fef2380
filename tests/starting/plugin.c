// A plug-in that reports what it can see of the adapter. With THROUGH_DEPENDENCY it only passes the question on.
#define _GNU_SOURCE
#include <stdio.h>

#ifdef THROUGH_DEPENDENCY
void describe(void);
void report(void) { describe(); }
#else
#include <dlfcn.h>
#include <infiniband/verbs.h>
#include <rdma/rdma_cma.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

static const char* first_device(struct ibv_device** list) {
  return list != NULL && list[0] != NULL ? list[0]->name : "none";
}

static const char* in_constructor;
__attribute__((constructor)) static void start(void) { in_constructor = first_device(ibv_get_device_list(NULL)); }

// The program has the first too, and softhca the second. Deep binding is asked for in order to get these.
const char* whose(void) { return "plug-in"; }
int eaccess(const char* path, int mode) { return path[0] + mode == '/' ? 42 : 0; }

static const char* library_of(void* function) {
  Dl_info info;
  return dladdr(function, &info) != 0 ? basename(info.dli_fname) : "unknown";
}

void describe(void) {
  struct ibv_device** (*look_up)(int*) = (struct ibv_device * *(*)(int*)) dlsym(RTLD_DEFAULT, "ibv_get_device_list");
  struct ibv_context** contexts = rdma_get_devices(NULL);
  struct rdma_event_channel* channel = rdma_create_event_channel();
  printf("constructor %s\n", in_constructor);
  printf("verbs %s\n", contexts != NULL && contexts[0] != NULL && ibv_alloc_pd(contexts[0]) != NULL ? "work" : "fail");
  printf("dlsym %s\n", first_device(look_up(NULL)));
  printf("manager %s\n", channel != NULL ? "works" : "fails");
  printf("sysfs %d\n", access("/sys/class/infiniband/softhca0/ports/1/state", R_OK));
  printf("own %s %d\n", whose(), eaccess("/", 0));
  printf("madvise %s\n", library_of((void*)madvise));
}

void report(void) { describe(); }
#endif
