// A static program with no libc, on the freestanding library. Its platform has no second view. With
// `filedescs=IN,OUT` it is an executor. A wrong result is named on standard error.
#include "platform.h"

#define STRING(text) #text
#define LINE(number) STRING(number)
#define CHECK(condition) ((condition) ? (void)0 : fail(LINE(__LINE__) ": " #condition "\n"))

void *memmove(void *to, const void *from, size_t len) {
  for (size_t done = 0; done < len; done++) {
    size_t at = to < from ? done : len - 1 - done;
    ((char *)to)[at] = ((const char *)from)[at];
  }
  return to;
}

void *memcpy(void *to, const void *from, size_t len) { return memmove(to, from, len); }

void *memset(void *to, int byte, size_t len) {
  while (len--) ((char *)to)[len] = byte;
  return to;
}

int memcmp(const void *one, const void *other, size_t len) {
  for (const unsigned char *a = one, *b = other; len--; a++, b++)
    if (*a != *b) return *a - *b;
  return 0;
}

int bcmp(const void *one, const void *other, size_t len) { return memcmp(one, other, len); }

static void leave(int status) { kernel(__NR_exit, status, 0, 0, 0, 0); }

static void say(const char *text) {
  for (; *text; text++) kernel(__NR_write, 2, (long)text, 1, 0, 0);
}

static void fail(const char *text) { say(text), say(jitport_last_error()->message), leave(1); }

static size_t all_reserved;

static int note_and_reserve(void *context, size_t len, void **start) {
  return all_reserved += len, on_reserve(context, len, start);
}

static void the_platform_is_checked_and_set_once(void) {
  jitport_heap *heap;
  CHECK(jitport_heap_new(NULL, &heap) == JITPORT_ERROR_INVALID);
  CHECK(jitport_platform_set(NULL) == JITPORT_ERROR_INVALID);
  jitport_platform table = linux_platform();
  table.commit = NULL;
  CHECK(jitport_platform_set(&table) == JITPORT_ERROR_INVALID);
  CHECK(!memcmp(jitport_last_error()->message, "platform->commit is null", 25));
  table.commit = on_commit, table.page_size = 1000;
  CHECK(jitport_platform_set(&table) == JITPORT_ERROR_INVALID);
  table.page_size = 4096, table.map_views = NULL;
  table.reserve = note_and_reserve, table.reserving_takes_memory = 1;
  CHECK(jitport_platform_set(&table) == JITPORT_OK);
  CHECK(jitport_platform_set(&table) == JITPORT_ERROR_BUSY);
}

static void code_is_published_and_called(void) {
  jitport_heap *heap;
  jitport_heap_info info = {.size = sizeof info};
  const void *entry;
  CHECK(jitport_heap_new(NULL, &heap) == JITPORT_OK);
  CHECK(jitport_heap_publish(heap, "\xb8\x2a\0\0\0\xc3", 6, &entry) == JITPORT_OK);
  CHECK(((int (*)(void))entry)() == 42);
  CHECK(jitport_heap_describe(heap, &info) == JITPORT_OK);
  CHECK(info.strategy == JITPORT_STRATEGY_FLIPPED_PAGES);
  CHECK(jitport_heap_release(heap, entry) == JITPORT_OK);
  CHECK(jitport_heap_release(heap, entry) == JITPORT_ERROR_NOT_LIVE);
  CHECK(jitport_heap_free(heap) == JITPORT_OK);
}

static void a_slab_reserves_only_itself(void) {
  jitport_slab_map *map;
  void *base;
  CHECK(jitport_slab_map_new(NULL, &map) == JITPORT_OK);
  CHECK(jitport_slab_map_reserve(map, 3 * 4096, &base) == JITPORT_OK);
  CHECK(all_reserved < 1 << 20);
  CHECK(jitport_slab_map_free(map) == JITPORT_OK);
}

static jitport_ring_server *server;

static bool echo(void *context, jitport_ring_request *request, uint64_t client, uint32_t is_last,
                 const void *bytes, size_t len) {
  CHECK(jitport_ring_request_reply(request, bytes, len) == JITPORT_OK);
  return !is_last || jitport_ring_server_stop(server) == JITPORT_OK;
}

static void call_the_parent(void *memory, size_t len) {
  static char sent[20000];
  jitport_ring_client *client;
  jitport_ring_reply reply;
  CHECK(jitport_ring_client_new_in_memory(memory, len, &client) == JITPORT_OK);
  for (size_t at = 0; at < sizeof sent; at++) sent[at] = at % 251;
  for (int is_last = 0; is_last < 2; is_last++) {
    CHECK(!jitport_ring_client_call(client, is_last, sent, sizeof sent, JITPORT_FOREVER, &reply));
    CHECK(reply.len == sizeof sent && !memcmp(reply.bytes, sent, sizeof sent));
  }
  leave(0);
}

static void a_ring_is_served_to_another_process(void) {
  enum { LEN = 16384 };
  char *memory =
      (char *)kernel(__NR_mmap, 0, LEN, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1);
  jitport_ring_server_options options = {.size = sizeof options, .handler = echo, .max_clients = 1};
  jitport_ring_client *client;
  CHECK(jitport_ring_client_new_in_memory(memory, LEN, &client) == JITPORT_ERROR_INVALID);
  CHECK(jitport_ring_server_new(&options, &server) == JITPORT_OK);
  CHECK(jitport_ring_server_attach_memory(server, NULL, LEN) == JITPORT_ERROR_INVALID);
  CHECK(jitport_ring_server_attach_memory(server, memory + 1, LEN - 1) == JITPORT_ERROR_INVALID);
  CHECK(jitport_ring_server_attach_memory(server, memory, 64) == JITPORT_ERROR_INVALID);
  CHECK(jitport_ring_server_attach_memory(server, memory, LEN) == JITPORT_OK);
  CHECK(jitport_ring_server_attach_memory(server, memory, LEN) == JITPORT_ERROR_OVER_LIMIT);
  long child = kernel(__NR_fork, 0, 0, 0, 0, 0);
  if (child == 0) call_the_parent(memory, LEN);
  int status = -1;
  CHECK(jitport_ring_server_run(server) == JITPORT_OK);
  CHECK(kernel(__NR_wait4, child, (long)&status, 0, 0, 0) == child && status == 0);
  CHECK(jitport_ring_server_attach_memory(server, memory, LEN) == JITPORT_ERROR_CLOSED);
  CHECK(jitport_ring_server_free(server) == JITPORT_OK);
}

static int read_pipe(void *ends, void *buffer, size_t capacity, size_t *len) {
  long count = kernel(__NR_read, ((int *)ends)[0], (long)buffer, capacity, 0, 0);
  *len = count < 0 ? 0 : count;
  return code_of(count);
}

static int write_pipe(void *ends, const void *bytes, size_t len) {
  return code_of(kernel(__NR_write, ((int *)ends)[1], (long)bytes, len, 0, 0));
}

static const void *resolve(void *context, const char *name, size_t len) {
  return len == 3 && !memcmp(name, "say", 3) ? (void *)say : NULL;
}

static void serve(const char *word) {
  int ends[2] = {0}, *end = ends;
  for (word += sizeof "filedescs"; *word; word++)
    if (*word == ',') end++;
    else *end = 10 * *end + *word - '0';
  jitport_executor *executor;
  jitport_executor_options options = {.size = sizeof options, .resolve = resolve};
  jitport_channel channel = {.size = sizeof channel, ends, read_pipe, write_pipe};
  CHECK(jitport_executor_new(&options, &executor) == JITPORT_ERROR_INVALID);
  options.triple = "x86_64-unknown-linux-gnu";
  CHECK(jitport_executor_new(&options, &executor) == JITPORT_OK);
  CHECK(jitport_executor_serve(executor, &channel) == JITPORT_OK);
  CHECK(jitport_executor_free(executor) == JITPORT_OK);
}

// The stack has the count of the arguments, and then the arguments.
__attribute__((used)) static void begin(char **stack) {
  the_platform_is_checked_and_set_once();
  a_slab_reserves_only_itself();
  if (stack[2]) serve(stack[2]);
  else code_is_published_and_called(), a_ring_is_served_to_another_process();
  leave(0);
}

__asm__(".globl _start\n_start: mov %rsp, %rdi\ncall begin");
