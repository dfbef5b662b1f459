// LLVM libc's RPC protocol in C, for either side. It shares nothing with the Rust.
// Compile with -DLAYOUT=1 or -DLAYOUT=2. One thread plays all the lanes of a wave.
#pragma once

#include <limits.h>
#include <linux/futex.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#define CHECK(condition)                                                                           \
  ((condition) ? (void)0 : (fprintf(stderr, "%s:%d: %s\n", __FILE__, __LINE__, #condition), exit(1)))

#define FOR_LANES(lane, mask)                                                                      \
  for (uint64_t left_ = (mask), lane; left_ && (lane = __builtin_ctzll(left_), 1); left_ &= left_ - 1)

enum { INCREMENT = 0x63008000, INTERFACE, STREAM };
enum { SUCCESS = 0, UNHANDLED = 0x1001 };

typedef struct { uint64_t w[8]; } packet;
typedef struct { uint64_t mask; uint32_t opcode; } header;
typedef struct {
  _Alignas(64) _Atomic uint64_t *value;
  _Atomic uint64_t *mailbox;
  uint32_t event_id;
} doorbell;

// A client or a server.
typedef struct {
  uint32_t port_count;
#if LAYOUT == 2
  doorbell *doorbell;
#endif
  _Atomic uint32_t *inbox, *outbox;
  header *headers;
  packet *packets;
  _Atomic uint32_t locks[(LAYOUT == 2 ? 16384 : 4096) / 32];
} process;

typedef struct {
  process *process;
  uint64_t own_lanes;
  uint32_t width, index, out;
  bool received, owns;
} port;

_Static_assert(sizeof(process) == (LAYOUT == 2 ? 2096 : 552), "");
_Static_assert(sizeof(header) == 16 && sizeof(doorbell) == 64, "");
_Static_assert(sizeof(port) == 32 && offsetof(port, out) == 24 && offsetof(port, owns) == 29, "");

// Which side an operation is for.
typedef enum { CLIENT, SERVER } side;

// A GPU only spins. Tests, which have more waves than cores, lower this.
static unsigned spins_before_yield = UINT_MAX;
[[maybe_unused]] static bool drops_interrupts;

static inline size_t buffer_size(uint32_t ports, uint32_t width) {
  return (LAYOUT == 2 ? 64 : 0) + 24 * (size_t)ports + 64 * (size_t)ports * width;
}

static inline process process_at(side side, char *base, uint32_t ports) {
  char *arrays = base + buffer_size(0, 0);
  _Atomic uint32_t *server = (void *)arrays, *client = server + ports;
  return (process){
      .port_count = ports,
#if LAYOUT == 2
      .doorbell = (void *)base,
#endif
      .inbox = side == SERVER ? client : server,
      .outbox = side == SERVER ? server : client,
      .headers = (void *)(arrays + 8 * ports),
      .packets = (void *)(arrays + 24 * ports),
  };
}

// Maps the file that is standard input where a device sees it. A process that spins must not
// outlive its host.
static inline void map_device_memory(void) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  void *wanted = (void *)0x200000000000;
  struct stat file;
  CHECK(fstat(0, &file) == 0);
  int flags = MAP_SHARED | MAP_FIXED_NOREPLACE;
  CHECK(mmap(wanted, file.st_size, PROT_READ | PROT_WRITE, flags, 0, 0) == wanted);
}

static inline void relax(unsigned *spins) {
  if (++*spins > spins_before_yield) sched_yield();
#ifdef __x86_64__
  __builtin_ia32_pause();
#endif
}

static inline uint32_t peek(_Atomic uint32_t *flag) {
  return atomic_load_explicit(flag, memory_order_relaxed);
}

static inline bool owner_is(side side, uint32_t in, uint32_t out) {
  return (in != out) == (side == SERVER);
}

static inline void unlock(process *process, uint32_t index) {
  atomic_fetch_and_explicit(&process->locks[index / 32], ~(1u << index % 32), memory_order_release);
}

// Takes the port if no one on this side has it, and this side owns it.
static inline bool try_take(side side, process *process, uint32_t width, uint32_t index, port *p) {
  uint32_t bit = 1u << index % 32;
  if (atomic_fetch_or_explicit(&process->locks[index / 32], bit, memory_order_acquire) & bit)
    return false;
  uint32_t out = peek(&process->outbox[index]);
  if (!owner_is(side, peek(&process->inbox[index]), out)) return unlock(process, index), false;
  atomic_thread_fence(memory_order_acquire);
  *p = (port){process, 1, width, index, out, .received = false, .owns = true};
  return true;
}

static inline header *header_of(port *p) { return &p->process->headers[p->index]; }

static inline packet *packet_of(port *p, unsigned lane) {
  return &p->process->packets[(size_t)p->index * p->width + lane];
}

static inline void hand_over(port *p) {
  p->out = !p->out;
  atomic_store_explicit(&p->process->outbox[p->index], p->out, memory_order_release);
  p->owns = p->received = false;
}

// After this the packets may be written, and then handed over.
static inline void begin_send(side side, port *p) {
  if (p->owns) return;
  for (unsigned spins = 0; !owner_is(side, peek(&p->process->inbox[p->index]), p->out);)
    relax(&spins);
  atomic_thread_fence(memory_order_acquire);
  p->owns = true;
}

// After this the packets may be read.
static inline void receive(side side, port *p) {
  if (p->received) hand_over(p);
  begin_send(side, p);
  p->received = true;
}

// Like LLVM's early clients, this stores to the mailbox without asking whether there is one.
// A futex stands in for the interrupt.
static inline void ring(process *client) {
#if LAYOUT == 2
  doorbell *bell = client->doorbell;
  if (!bell->value || atomic_fetch_add_explicit(bell->value, 1, memory_order_relaxed) != 0) return;
  atomic_store(bell->mailbox, bell->event_id);
  if (!drops_interrupts) syscall(SYS_futex, bell->mailbox, FUTEX_WAKE, 1, 0, 0, 0);
#endif
}

// LLVM's client always passes 0 for `first`.
static inline port client_open(process *client, uint32_t width, uint32_t first, uint32_t opcode,
                               uint64_t mask) {
  port p;
  unsigned spins = 0;
  for (uint32_t index = first; !try_take(CLIENT, client, width, index, &p);)
    if (++index == client->port_count) index = 0, relax(&spins);
  *header_of(&p) = (header){mask, opcode};
  ring(client);
  return p;
}

static inline void client_close(port *p) { unlock(p->process, p->index); }

// Walks the ports once, from 0, as LLVM's server does.
static inline bool server_try_open(process *server, uint32_t width, port *p) {
  _Atomic uint32_t *inbox = server->inbox, *outbox = server->outbox;
  for (uint32_t index = 0, count = server->port_count; index < count; index++)
    if (owner_is(SERVER, peek(&inbox[index]), peek(&outbox[index])) &&
        try_take(SERVER, server, width, index, p))
      return true;
  return false;
}

static inline void server_close(port *p) {
  if (p->owns) hand_over(p);
  unlock(p->process, p->index);
#if LAYOUT == 2
  _Atomic uint64_t *value = p->process->doorbell->value;
  if (value) atomic_fetch_sub_explicit(value, 1, memory_order_relaxed);
#endif
}

static inline void serve_increment(port *p) {
  receive(SERVER, p);
  FOR_LANES(lane, header_of(p)->mask) packet_of(p, lane)->w[0]++;
  hand_over(p);
}

typedef struct { uint64_t len; char *bytes; } string;

// Moves the part of `text` that belongs in packet `number`. Returns whether more follows.
static inline bool move_piece(string text, packet *packet, uint64_t number, bool is_outgoing) {
  uint64_t start = number ? 56 + 64 * (number - 1) : 0, room = number ? 64 : 56;
  if (start >= text.len) return false;
  char *inside = (char *)packet + 64 - room;
  uint64_t len = text.len - start < room ? text.len - start : room;
  is_outgoing ? memcpy(inside, text.bytes + start, len) : memcpy(text.bytes + start, inside, len);
  return start + room < text.len;
}

static inline void send_n(side side, port *p, uint64_t mask, const string *texts) {
  for (uint64_t number = 0, more = true; more; number++) {
    begin_send(side, p);
    more = false;
    FOR_LANES(lane, mask) {
      if (number == 0) packet_of(p, lane)->w[0] = texts[lane].len;
      more |= move_piece(texts[lane], packet_of(p, lane), number, true);
    }
    hand_over(p);
  }
}

// The caller frees the strings.
static inline void recv_n(side side, port *p, uint64_t mask, string *texts) {
  for (uint64_t number = 0, more = true; more; number++) {
    receive(side, p);
    more = false;
    FOR_LANES(lane, mask) {
      packet *packet = packet_of(p, lane);
      if (number == 0) texts[lane] = (string){packet->w[0], malloc(packet->w[0] + 1)};
      CHECK(texts[lane].bytes);
      more |= move_piece(texts[lane], packet, number, false);
    }
  }
}
