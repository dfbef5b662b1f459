// A client of LLVM libc's GPU RPC, layout 2, for device code that links no libc. It is GNU C23,
// for clang's NVPTX (sm_70 and later) and AMDGPU targets. Include it in one file of an image.
// After changing it, run `./compile.sh > check.ptx` in this folder.
//
// The lanes named on opening a port make every call on it together. The first of them, the
// leader, does all the locking, flipping and waiting. It meets the others before each release and
// after each acquire, so that its ordering covers their packets too.
#pragma once

#include <gpuintrin.h>
#include <stdint.h>

enum : uint32_t { RPC_MOST_PORTS = 16384, RPC_PRINTF_TO_STDOUT = 0x63000015 };

struct rpc_doorbell {
  uint64_t *counter, *mailbox;
  uint32_t event_id;
};

struct rpc_header {
  uint64_t lanes;
  uint32_t opcode;
};

union rpc_packet {
  uint64_t words[8];
  char bytes[64];
};

// The host fills this in before any kernel runs.
[[gnu::visibility("protected")]] struct {
  uint32_t port_count;
  const struct rpc_doorbell *doorbell;
  uint32_t *inbox, *outbox;
  struct rpc_header *headers;
  union rpc_packet *packets;
  uint32_t locks[RPC_MOST_PORTS / 32];
} __llvm_rpc_client;
static_assert(sizeof __llvm_rpc_client == 2096, "the host tells the layout by this size");

struct rpc_port {
  uint64_t lanes;
  uint32_t index, outbox;
  bool is_ours, has_received;
};

// On NVPTX, LLVM drops the ordering and scope of these three without a word.
#ifdef __NVPTX__
#define RPC_ATOM(operation, constraint, address, operand)                                          \
  ({                                                                                               \
    typeof(*(address)) before;                                                                     \
    __asm__ volatile("atom." operation " %0, [%1], %2;"                                            \
                     : "=" constraint(before)                                                      \
                     : "l"(address), constraint(operand)                                           \
                     : "memory");                                                                  \
    before;                                                                                        \
  })
#define rpc_lock(word, bit) RPC_ATOM("acquire.gpu.or.b32", "r", word, bit)
#define rpc_unlock(word, bit) RPC_ATOM("release.gpu.and.b32", "r", word, ~(bit))
#define rpc_count(counter) RPC_ATOM("relaxed.sys.add.u64", "l", counter, (uint64_t)1)
#else
#define rpc_lock(word, bit)                                                                        \
  __scoped_atomic_fetch_or(word, bit, __ATOMIC_ACQUIRE, __MEMORY_SCOPE_DEVICE)
#define rpc_unlock(word, bit)                                                                      \
  __scoped_atomic_fetch_and(word, ~(bit), __ATOMIC_RELEASE, __MEMORY_SCOPE_DEVICE)
#define rpc_count(counter)                                                                         \
  __scoped_atomic_fetch_add(counter, 1, __ATOMIC_RELAXED, __MEMORY_SCOPE_SYSTEM)
#endif

#define rpc_load(word) __scoped_atomic_load_n(word, __ATOMIC_RELAXED, __MEMORY_SCOPE_SYSTEM)
#define rpc_store(word, value)                                                                     \
  __scoped_atomic_store_n(word, value, __ATOMIC_RELAXED, __MEMORY_SCOPE_SYSTEM)
#define rpc_fence(order) __scoped_atomic_thread_fence(order, __MEMORY_SCOPE_SYSTEM)

// Waits for all of `lanes`, and orders their memory accesses.
static inline void rpc_meet(uint64_t lanes) {
#ifdef __AMDGPU__
  // Its barrier holds back no loads or stores by itself.
  __builtin_amdgcn_fence(__ATOMIC_ACQ_REL, "wavefront");
#endif
  __gpu_sync_lane(lanes);
}

static inline uint32_t rpc_wave_id(void) {
  uint32_t thread = __gpu_block_id_x() * __gpu_num_threads_x() + __gpu_thread_id_x();
  return thread / __gpu_num_lanes();
}

static inline void rpc_ring(void) {
  const struct rpc_doorbell *doorbell = __llvm_rpc_client.doorbell;
  if (!doorbell->counter || rpc_count(doorbell->counter) != 0 || !doorbell->mailbox)
    return;
  rpc_store(doorbell->mailbox, doorbell->event_id);
  rpc_fence(__ATOMIC_RELEASE);
#ifdef __AMDGPU__
  __builtin_amdgcn_s_sendmsg(/* interrupt */ 1, doorbell->event_id);
#endif
}

// Locks a port that the server is done with. Each wave starts from its own, so few ever compete.
static inline void rpc_claim(struct rpc_port *port) {
  for (uint32_t next = rpc_wave_id();; next++) {
    port->index = next % __llvm_rpc_client.port_count;
    uint32_t *word = &__llvm_rpc_client.locks[port->index / 32], bit = 1u << port->index % 32;
    if (!(rpc_lock(word, bit) & bit)) {
      port->outbox = rpc_load(&__llvm_rpc_client.outbox[port->index]);
      if (rpc_load(&__llvm_rpc_client.inbox[port->index]) == port->outbox)
        return rpc_fence(__ATOMIC_ACQUIRE);
      rpc_unlock(word, bit);
    }
    __gpu_thread_suspend();
  }
}

static inline struct rpc_port rpc_open(uint64_t lanes, uint32_t opcode) {
  struct rpc_port port = {.lanes = lanes, .is_ours = true};
  if (__gpu_is_first_in_lane(lanes)) {
    rpc_claim(&port);
    __llvm_rpc_client.headers[port.index] = (struct rpc_header){lanes, opcode};
    rpc_ring();
  }
  rpc_meet(lanes);
  port.index = __gpu_read_first_lane_u32(lanes, port.index);
  return port;
}

static inline void rpc_close(struct rpc_port *port) {
  rpc_meet(port->lanes);
  if (__gpu_is_first_in_lane(port->lanes))
    rpc_unlock(&__llvm_rpc_client.locks[port->index / 32], 1u << port->index % 32);
}

// Waits until the port is ours, and returns this lane's packet.
static inline union rpc_packet *rpc_packet(struct rpc_port *port) {
  if (!port->is_ours) {
    if (__gpu_is_first_in_lane(port->lanes)) {
      while (rpc_load(&__llvm_rpc_client.inbox[port->index]) != port->outbox)
        __gpu_thread_suspend();
      rpc_fence(__ATOMIC_ACQUIRE);
    }
    rpc_meet(port->lanes);
    port->is_ours = true;
  }
  return &__llvm_rpc_client.packets[port->index * __gpu_num_lanes() + __gpu_lane_id()];
}

// Hands the packets, which the lanes have had from `rpc_packet`, to the server.
static inline void rpc_send(struct rpc_port *port) {
  rpc_meet(port->lanes);
  if (__gpu_is_first_in_lane(port->lanes)) {
    rpc_fence(__ATOMIC_RELEASE);
    rpc_store(&__llvm_rpc_client.outbox[port->index], port->outbox ^= 1);
  }
  port->is_ours = port->has_received = false;
}

static inline const union rpc_packet *rpc_receive(struct rpc_port *port) {
  if (port->has_received)
    rpc_send(port);
  port->has_received = true;
  return rpc_packet(port);
}

// Sends a byte string from each lane: its length, and then its bytes, 64 to a packet.
[[gnu::noinline]] static void rpc_send_bytes(struct rpc_port *port, const void *from,
                                             uint64_t length) {
  // Filled here, so that the bus carries words and not single bytes.
  union rpc_packet packet = {.words = {length}};
  uint64_t sent = 0;
  for (uint32_t at = sizeof length;; at = 0) {
    while (at < sizeof packet && sent < length)
      packet.bytes[at++] = ((const char *)from)[sent++];
    *rpc_packet(port) = packet;
    rpc_send(port);
    if (!__gpu_ballot(port->lanes, sent < length))
      return;
  }
}

// Receives a byte string in each lane, and returns its length. What does not fit is dropped.
[[gnu::noinline]] static uint64_t rpc_receive_bytes(struct rpc_port *port, void *into,
                                                    uint64_t capacity) {
  union rpc_packet packet = *rpc_receive(port);
  uint64_t length = packet.words[0], received = 0;
  for (uint32_t at = sizeof length;; at = 0, packet = *rpc_receive(port)) {
    for (; at < sizeof packet && received < length; at++, received++)
      if (received < capacity)
        ((char *)into)[received] = packet.bytes[at];
    if (!__gpu_ballot(port->lanes, received < length))
      return length;
  }
}

// Sends one word from each lane, and wants no reply.
[[gnu::noinline]] static void rpc_post(uint64_t lanes, uint32_t opcode, uint64_t word) {
  struct rpc_port port = rpc_open(lanes, opcode);
  rpc_packet(&port)->words[0] = word;
  rpc_send(&port);
  rpc_close(&port);
}

// Sends one word from each lane, and returns the first word of that lane's reply.
[[gnu::noinline]] static uint64_t rpc_call(uint64_t lanes, uint32_t opcode, uint64_t word) {
  struct rpc_port port = rpc_open(lanes, opcode);
  rpc_packet(&port)->words[0] = word;
  rpc_send(&port);
  word = rpc_receive(&port)->words[0];
  rpc_close(&port);
  return word;
}

static inline void rpc_send_string(struct rpc_port *port, const char *string) {
  uint64_t size = 0;
  while (string && string[size++])
    ;
  rpc_send_bytes(port, string, size);
}

// printf. `arguments` is a structure of the promoted arguments, in order.
static inline int rpc_printf(uint64_t lanes, const char *format, const void *arguments,
                             uint64_t size) {
  struct rpc_port port = rpc_open(lanes, RPC_PRINTF_TO_STDOUT);
  rpc_send_string(&port, format);
  rpc_receive(&port); // The size that the server expects. We know better.
  rpc_send_bytes(&port, arguments, size);
  for (;;) {
    const union rpc_packet *reply = rpc_receive(&port);
    int result = (int)reply->words[0];
    const char *wanted = (const char *)reply->words[1];
    if (!__gpu_ballot(lanes, wanted)) {
      rpc_close(&port);
      return result;
    }
    rpc_send_string(&port, wanted);
  }
}
