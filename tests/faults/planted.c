// For `softhca sweep`: every failure is handled but three.
#include <infiniband/verbs.h>
#include <unistd.h>

static int use(struct ibv_pd* pd) {
  static char buffer[64];
  struct ibv_device_attr device;
  for (int i = 0; i < 100; ++i) {
    if (ibv_query_device(pd->context, &device) != 0) return 1;
  }
  struct ibv_mr* mr = ibv_reg_mr(pd, buffer, sizeof buffer, 0);      // crash
  const int is_unkeyed = mr->lkey == 0;                              // NOLINT(clang-analyzer-core.NullDereference)
  struct ibv_cq* cq = ibv_create_cq(pd->context, 1, NULL, NULL, 0);  // leak
  if (cq == NULL) return 1;
  struct ibv_port_attr port;
  if (ibv_query_port(pd->context, 1, &port) != 0) pause();  // hang
  ibv_destroy_cq(cq);
  ibv_dereg_mr(mr);
  return is_unkeyed;
}

int main(void) {
  struct ibv_device** devices = ibv_get_device_list(NULL);
  if (devices == NULL) return 1;
  struct ibv_context* context = ibv_open_device(devices[0]);
  ibv_free_device_list(devices);
  if (context == NULL) return 1;
  struct ibv_pd* pd = ibv_alloc_pd(context);
  const int status = pd == NULL || use(pd);
  if (pd != NULL) ibv_dealloc_pd(pd);
  ibv_close_device(context);
  return status;
}
