// A process that passes for a GPU: kernel CLIENT_ADDRESS WIDTH ACT NUMBER
// Its standard input is the device's memory, in which a server has planted the client.
#include <time.h>

#include "waves.h"

enum { NOTE = 1, UNKNOWN = 0x7f000001 };

// A one-way message on each of `count` ports, numbered from 0. It does not wait for the server.
static void post(wave *w, uint64_t count) {
  for (uint64_t number = 0; number < count; number++) {
    port p = client_open(w->client, w->width, number % w->client->port_count, NOTE, 1);
    send_word(&p, 1, number);
    client_close(&p);
  }
}

// The first packet of a stream of `len` bytes, and then nothing.
static void stall(wave *w, uint64_t len) {
  port p = client_open(w->client, w->width, 0, STREAM, 1);
  send_word(&p, 1, len);
  begin_send(CLIENT, &p);
}

// Two packets that no one expects. The wave reads its own request back.
static void call_unknown(wave *w) {
  port p = client_open(w->client, w->width, 0, UNKNOWN, 1);
  send_word(&p, 1, 1), send_word(&p, 1, 2);
  expect_word(&p, 1, 2);
  client_close(&p);
}

static double seconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec + now.tv_nsec / 1e9;
}

static double seconds_per_call(wave *w, uint64_t calls, bool at_random) {
  uint64_t ports = at_random ? w->client->port_count : 1;
  double start = seconds();
  for (uint64_t call = 0; call < calls; call++) {
    port p = client_open(w->client, 1, (draw(w) >> 32) * ports >> 32, INCREMENT, 1);
    send_word(&p, 1, call);
    expect_word(&p, 1, call + 1);
    client_close(&p);
  }
  return (seconds() - start) / calls;
}

static int ascending(const void *a, const void *b) {
  return (*(double *)a > *(double *)b) - (*(double *)a < *(double *)b);
}

// Prints the median of 101 batches, which a preemption of either side does not move.
static void time_calls(wave *w, uint64_t calls, bool at_random) {
  double batches[101];
  spins_before_yield = UINT_MAX;
  for (int batch = 0; batch < 101; batch++)
    batches[batch] = seconds_per_call(w, calls / 100, at_random);
  qsort(batches, 101, sizeof *batches, ascending);
  printf("%g\n", batches[50]);
}

int main(int argc, char **argv) {
  CHECK(argc == 5);
  map_device_memory();
  spins_before_yield = 64;
  drops_interrupts = getenv("DROP_INTERRUPTS");
  const char *act = argv[3];
  uint64_t number = strtoull(argv[4], NULL, 0);
  wave w = {(process *)strtoull(argv[1], NULL, 0), atoi(argv[2]), .seed = 1, .calls = number};

  if (!strcmp(act, "calls")) run_waves(w);
  else if (!strcmp(act, "post")) post(&w, number);
  else if (!strcmp(act, "stall")) stall(&w, number);
  else if (!strcmp(act, "open")) client_open(w.client, w.width, 0, NOTE, 1);
  else if (!strcmp(act, "unknown")) call_unknown(&w);
  else if (!strcmp(act, "overrun")) call_stream(&w, 7, (uint64_t[]){number, number + 1, 9 * number}, number);
  else if (!strcmp(act, "time-first")) time_calls(&w, number, false);
  else if (!strcmp(act, "time-random")) time_calls(&w, number, true);
  else CHECK(!"a known act");
}
