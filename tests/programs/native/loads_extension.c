#include <dlfcn.h>
#include <stdio.h>

int offered_by_host(void) { return 41; }

int main(void) {
  void *library = dlopen("./extension.so", RTLD_NOW);
  if (!library) return puts(dlerror());
  printf("%d\n", ((int (*)(void))dlsym(library, "extend"))());
}
