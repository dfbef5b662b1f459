// Opens the JIT library "plugin" through the ORC runtime.
#include "whereabouts.h"
#include <dlfcn.h>

void *__orc_rt_jit_dlopen(const char *name, int mode);
void *__orc_rt_jit_dlsym(void *library, const char *name);
int __orc_rt_jit_dlclose(void *library);

int main(void) {
  say_where();
  void *plugin = __orc_rt_jit_dlopen("plugin", RTLD_LAZY);
  if (!plugin)
    return 1;
  int (*answer)(void) = (int (*)(void))__orc_rt_jit_dlsym(plugin, "answer");
  printf("answer %d\n", answer());
  return __orc_rt_jit_dlclose(plugin);
}
