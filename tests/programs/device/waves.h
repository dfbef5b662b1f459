// Waves that make libc's three test calls, with random lanes, and check every answer.
#pragma once

#include <pthread.h>

#include "rpc.h"

#define POISON 0xdeadbeefdeadbeef

typedef struct {
  process *client;
  uint32_t width;
  uint64_t seed, calls;
} wave;

// A step of a linear congruential generator, with the good bits brought down.
static inline uint64_t draw(wave *w) {
  w->seed = w->seed * 6364136223846793005 + 1442695040888963407;
  return w->seed ^ w->seed >> 32;
}

static inline uint64_t all_lanes(uint32_t width) { return UINT64_MAX >> (64 - width); }

static inline uint64_t some_lanes(wave *w) {
  uint64_t kind = draw(w) % 4, lanes = kind == 0 ? UINT64_MAX : kind == 1 ? 0 : draw(w);
  if (kind == 2) lanes &= draw(w), lanes &= draw(w);
  return (lanes & all_lanes(w->width)) | 1ull << draw(w) % w->width;
}

static inline port open_poisoned(wave *w, uint32_t opcode, uint64_t mask) {
  port p = client_open(w->client, w->width, 0, opcode, mask);
  FOR_LANES(lane, all_lanes(w->width))
    for (int word = 0; word < 8; word++) packet_of(&p, lane)->w[word] = POISON;
  return p;
}

// The port must be the client's. Checks that the server has left the idle lanes alone.
static inline void close_checked(port *p, uint64_t mask) {
  FOR_LANES(lane, all_lanes(p->width) & ~mask)
    for (int word = 0; word < 8; word++) CHECK(packet_of(p, lane)->w[word] == POISON);
  client_close(p);
}

static inline void send_word(port *p, uint64_t mask, uint64_t value) {
  begin_send(CLIENT, p);
  FOR_LANES(lane, mask) packet_of(p, lane)->w[0] = value;
  hand_over(p);
}

static inline void expect_word(port *p, uint64_t mask, uint64_t value) {
  receive(CLIENT, p);
  FOR_LANES(lane, mask) CHECK(packet_of(p, lane)->w[0] == value);
}

static inline void call_increment(wave *w, uint64_t mask) {
  uint64_t value = draw(w);
  port p = open_poisoned(w, INCREMENT, mask);
  FOR_LANES(lane, mask) packet_of(&p, lane)->w[0] = value ^ lane;
  hand_over(&p);
  receive(CLIENT, &p);
  FOR_LANES(lane, mask) CHECK(packet_of(&p, lane)->w[0] == (value ^ lane) + 1);
  close_checked(&p, mask);
}

// Every order of two operations, and either ending. One lane, since the lanes share a count.
static inline void call_interface(wave *w) {
  uint64_t mask = 1ull << draw(w) % w->width, ends_with_send = draw(w) % 2;
  port p = open_poisoned(w, INTERFACE, mask);
  send_word(&p, mask, ends_with_send);
  send_word(&p, mask, 10), expect_word(&p, mask, 11);
  send_word(&p, mask, 20), expect_word(&p, mask, 21);
  send_word(&p, mask, 30), send_word(&p, mask, 40);
  expect_word(&p, mask, 41), expect_word(&p, mask, 42);
  if (ends_with_send) send_word(&p, mask, 50), client_close(&p);
  else expect_word(&p, mask, 43), close_checked(&p, mask);
}

// Sends each lane's length of bytes. Those over `limit` must come back empty, and the rest whole.
static inline void call_stream(wave *w, uint64_t mask, const uint64_t *lens, uint64_t limit) {
  string sent[64], echoed[64];
  FOR_LANES(lane, mask) {
    sent[lane] = (string){lens[lane], malloc(lens[lane] + 1)};
    for (uint64_t at = 0; at < lens[lane]; at++) sent[lane].bytes[at] = (char)draw(w);
  }
  port p = open_poisoned(w, STREAM, mask);
  send_n(CLIENT, &p, mask, sent);
  recv_n(CLIENT, &p, mask, echoed);
  close_checked(&p, mask);
  FOR_LANES(lane, mask) {
    CHECK(echoed[lane].len == (lens[lane] > limit ? 0 : lens[lane]));
    CHECK(memcmp(echoed[lane].bytes, sent[lane].bytes, echoed[lane].len) == 0);
    free(sent[lane].bytes), free(echoed[lane].bytes);
  }
}

static inline void *make_calls(void *argument) {
  static const uint64_t edges[] = {0, 1, 55, 56, 57, 119, 120, 121, 184, 185, 300};
  wave *w = argument;
  for (uint64_t call = 0; call < w->calls; call++) {
    uint64_t lens[64], choices = 1 + draw(w) % (sizeof edges / sizeof *edges);
    for (int lane = 0; lane < 64; lane++) lens[lane] = edges[draw(w) % choices];
    if (call % 3 == 0) call_increment(w, some_lanes(w));
    else if (call % 3 == 1) call_stream(w, some_lanes(w), lens, UINT64_MAX);
    else call_interface(w);
  }
  return NULL;
}

// Runs four waves like `model` at once.
static inline void run_waves(wave model) {
  pthread_t threads[4];
  wave waves[4];
  for (int index = 0; index < 4; index++) {
    waves[index] = model, waves[index].seed += index;
    CHECK(pthread_create(&threads[index], NULL, make_calls, &waves[index]) == 0);
  }
  for (int index = 0; index < 4; index++) pthread_join(threads[index], NULL);
}
