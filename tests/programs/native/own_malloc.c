#include <stdio.h>
#include <string.h>

static _Alignas(16) char arena[1 << 20];
static size_t used;

void *malloc(size_t len) { return used += (len + 15) & ~(size_t)15, arena + sizeof arena - used; }
void free(void *block) {}

int main(int argc, char **argv) {
  char *copy = strdup(argv[1]);
  printf("%s, %s\n", copy, copy >= arena && copy < arena + sizeof arena ? "mine" : "libc's");
}
