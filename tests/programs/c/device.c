// The device server. Threads play the waves, with a client that shares nothing with the library.
#include "../device/waves.h"

#include "check.h"

enum { EXIT = 0x63000001, PUTS = 0x63000005, MALLOC = 0x6300000a };
enum { DOUBLE = 1, REVERSE, REENTER, MEASURE, UNKNOWN };
enum { WIDTH = 32, MAX_STREAM = 400 };

static process client;
static jitport_device_server *server;
static size_t image;
static _Atomic int buffers, complaints, exit_status;
static int refusal;
static const void *address_space;
static int (*reader)(void *, uint64_t, void *, size_t);

static int find(void *context, const char *name, uint64_t *address, size_t *len) {
  if (context && !strcmp(name, "__llvm_rpc_client"))
    *address = (uintptr_t)context, *len = sizeof client;
  return 0;
}

static int write_variable(void *context, uint64_t address, const void *bytes, size_t len) {
  memcpy((void *)address, bytes, len);
  return refusal;
}

static int read_variable(void *context, uint64_t address, void *bytes, size_t len) {
  memcpy(bytes, (void *)address, len);
  return 0;
}

static int allocate_shared(void *context, size_t len, void **host, uint64_t *address) {
  int code = posix_memalign(host, 64, len);
  *address = (uintptr_t)*host, buffers++;
  return code;
}

static void free_shared(void *context, void *host, size_t len) { free(host), buffers--; }

static int allocate_misaligned(void *context, uint64_t len, uint64_t *address) {
  *address = (2 << 20) + 4096;
  return 0;
}

static jitport_status attach(process *variable, size_t *id) {
  jitport_image *table = SIZED(jitport_image, .context = variable, .width = WIDTH,
                               .resident_waves = 8, .find = find, .write = write_variable,
                               .allocate_shared = allocate_shared, .free_shared = free_shared,
                               .allocate = allocate_misaligned, .address_space = address_space,
                               .read = reader);
  return jitport_device_server_attach(server, table, id);
}

static void reverse(jitport_exchange *exchange, uint64_t lanes) {
  jitport_bytes strings[JITPORT_MAX_LANES];
  char reversed[WIDTH][MAX_STREAM];
  FAILS(INVALID, "strings is null", jitport_exchange_recv_bytes(exchange, NULL));
  FAILS(OVER_LIMIT, "", jitport_exchange_recv_bytes(exchange, strings));
  FOR_LANES(lane, lanes) {
    const char *end = (const char *)strings[lane].bytes + strings[lane].len;
    for (size_t at = 0; at < strings[lane].len; at++) reversed[lane][at] = *--end;
    strings[lane].bytes = reversed[lane];
  }
  OK(jitport_exchange_send_bytes(exchange, strings));
}

static bool handle(void *context, jitport_exchange *exchange, size_t id, uint32_t opcode,
                   uint64_t lanes) {
  jitport_packet packets[JITPORT_MAX_LANES];
  CHECK(context == &server && id == image);
  if (opcode == REVERSE) reverse(exchange, lanes);
  if (opcode == MEASURE) {
    jitport_bytes strings[JITPORT_MAX_LANES];
    if (jitport_exchange_recv_bytes(exchange, strings))
      FAILS(OVER_LIMIT, "would hold more than the limit of 1000", jitport_last_error()->status);
    packets[0] = (jitport_packet){{strings[0].len}};
    OK(jitport_exchange_send(exchange, packets));
  }
  if (opcode == REENTER) {
    FAILS(BUSY, "", jitport_device_server_flush(server));
    FAILS(BUSY, "", jitport_device_server_free(server));
  }
  if (opcode == DOUBLE || opcode == REENTER) {
    OK(jitport_exchange_recv(exchange, packets));
    FOR_LANES(lane, lanes) packets[lane].words[0] *= 2;
    OK(jitport_exchange_send(exchange, packets));
  }
  return opcode < UNKNOWN;
}

static void complain(void *context, const char *message) { complaints++; }

static void exited(void *context, size_t id, bool aborted, int status) {
  CHECK(id == image && !aborted);
  exit_status = status;
}

static void call_with_word(uint32_t opcode, uint64_t mask, uint64_t word, uint64_t answer) {
  port p = open_poisoned(&(wave){&client, WIDTH}, opcode, mask);
  send_word(&p, mask, word), expect_word(&p, mask, answer);
  close_checked(&p, mask);
}

static void call_reverse(void) {
  static char too_long[MAX_STREAM + 1];
  string sent[] = {{3, "abc"}, {0}, {sizeof too_long, too_long}}, back[3];
  port p = client_open(&client, WIDTH, 0, REVERSE, 5);
  send_n(CLIENT, &p, 5, sent), recv_n(CLIENT, &p, 5, back);
  client_close(&p);
  CHECK(back[0].len == 3 && !memcmp(back[0].bytes, "cba", 3) && back[2].len == 0);
  free(back[0].bytes), free(back[2].bytes);
}

static void call_libc(void) {
  port p = client_open(&client, WIDTH, 0, PUTS, 1);
  send_n(CLIENT, &p, 1, &(string){15, "from the device"}), expect_word(&p, 1, 16);
  client_close(&p);

  p = client_open(&client, WIDTH, 0, EXIT, 1);
  send_word(&p, 1, 0), receive(CLIENT, &p), send_word(&p, 1, 3);
  client_close(&p);
  OK(jitport_device_server_flush(server));
  CHECK(exit_status == 3);
}

static void the_buffered_bytes_are_limited(void) {
  static char zeros[(16 << 10) + 1001];
  OK(jitport_device_server_new(SIZED(jitport_device_server_options, .context = &server,
                                     .handler = handle, .max_buffered = 1000),
                               &server));
  OK(attach(&client, &image));
  for (size_t len = sizeof zeros - 1; len <= sizeof zeros; len++) {
    port p = client_open(&client, WIDTH, 0, MEASURE, 1);
    send_n(CLIENT, &p, 1, &(string){len, zeros}), expect_word(&p, 1, len % sizeof zeros);
    client_close(&p);
  }
  OK(jitport_device_server_free(server));
}

// An earlier server has left the client pointing at its ports.
static void a_planted_client_is_refused_if_it_can_be_read(void) {
  reader = read_variable;
  OK(jitport_device_server_new(NULL, &server));
  CHECK(attach(&client, &image) != JITPORT_OK);
  CHECK(strstr(jitport_last_error()->message, "attached already"));
  memset(&client, 0, sizeof client);
  OK(attach(&client, &image));
  OK(jitport_device_server_free(server));
  CHECK(client.port_count == 0);
}

int main(void) {
  spins_before_yield = 64;
  jitport_device_server_options *options =
      SIZED(jitport_device_server_options, .context = &server, .handler = handle, .exited = exited,
            .log = complain, .max_stream = MAX_STREAM, .directory = "absent");
  FAILS(REFUSED, "absent", jitport_device_server_new(options, &server));
  CHECK(jitport_last_error()->os_error == ENOENT);
  options->directory = ".", options->flags = 8;
  FAILS(INVALID, "flags", jitport_device_server_new(options, &server));
  options->flags = 0;
  OK(jitport_device_server_new(options, &server));

  OK(attach(NULL, &image));
  CHECK(image == 0);
  refusal = 4104;
  FAILS(REFUSED, "write", attach(&client, &image));
  CHECK(jitport_last_error()->os_error == 4104 && buffers == 0);
  refusal = 0;
  OK(attach(&client, &image));
  CHECK(image != 0 && client.port_count == 8);

  run_waves((wave){&client, WIDTH, .seed = 1, .calls = 30});
  call_with_word(DOUBLE, 0x80000005, 21, 42);
  call_with_word(REENTER, 1, 4, 8);
  call_libc();
  CHECK(complaints == 0);
  call_with_word(UNKNOWN, 1, 4, 4);
  OK(jitport_device_server_flush(server));
  CHECK(complaints == 1);
  call_with_word(MALLOC, 1, 16, 0);
  CHECK(complaints == 2);
  call_reverse();

  OK(jitport_device_server_detach(server, image));
  FAILS(NOT_LIVE, "", jitport_device_server_detach(server, image));
  CHECK(buffers == 0);
  OK(attach(&client, &image));
  CHECK(attach(&client, &(size_t){0}) != JITPORT_OK);
  address_space = &address_space;
  OK(attach(&client, &image));
  OK(jitport_device_server_free(server));
  CHECK(buffers == 0);

  the_buffered_bytes_are_limited();
  a_planted_client_is_refused_if_it_can_be_read();
  server = NULL; // So that a leak is seen.
}
