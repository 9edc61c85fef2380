// usage: plugin_host lazy|now NAME...
// Loads each plug-in with RTLD_DEEPBIND, and has the last one report.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>

const char* whose(void) { return "program"; }

int main(int argc, char** argv) {
  void* plugin = NULL;
  for (int i = 2; i < argc; ++i) {
    plugin = dlopen(argv[i], RTLD_DEEPBIND | (strcmp(argv[1], "lazy") == 0 ? RTLD_LAZY : RTLD_NOW));
    if (plugin == NULL) return puts(dlerror()), 1;
  }
  if (plugin == NULL) return 2;
  ((void (*)(void))dlsym(plugin, "report"))();
  return dlclose(plugin);
}
