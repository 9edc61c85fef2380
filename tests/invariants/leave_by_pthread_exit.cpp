// Its only thread ends with a device open, which an exit handler closes.
#include <infiniband/verbs.h>

#include <cstdlib>

int main() {
  ibv_device** devices = ibv_get_device_list(nullptr);
  static ibv_context* const context = ibv_open_device(devices[0]);
  ibv_free_device_list(devices);
  if (context == nullptr || std::atexit([] { std::_Exit(ibv_close_device(context)); }) != 0) return 1;
  pthread_exit(nullptr);
}
