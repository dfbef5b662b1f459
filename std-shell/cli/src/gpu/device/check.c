// The kernels of `jitport check-gpu`. Each lane judges the answers that it gets.
#include "client.h"

enum : uint32_t {
  NOOP = 0x63000000,
  MALLOC = 0x6300000a,
  FREE = 0x6300000b,
  INCREMENT = 0x63008000,
  ECHO = 0x63008002,
};

enum : uint32_t { LONGEST_ECHO = 200, SLAB = 2 << 20, WARPS_PER_ALLOCATOR = 1024 };

// How many lanes have found each thing right. The host knows how many should have.
[[gnu::visibility("protected")]] struct {
  uint32_t increments, echoes, prints, slabs, round_trips;
} check_tally;

static void tally(uint32_t *count, bool is_right) {
  if (!is_right)
    return;
#ifdef __NVPTX__
  RPC_ATOM("relaxed.gpu.add.u32", "r", count, 1u);
#else
  __scoped_atomic_fetch_add(count, 1, __ATOMIC_RELAXED, __MEMORY_SCOPE_DEVICE);
#endif
}

static bool increments(uint64_t lanes, uint32_t warp, uint32_t lane) {
  uint64_t word = (uint64_t)warp << 32 | lane;
  return rpc_call(lanes, INCREMENT, word) == word + 1;
}

// Lanes differ in length, so some finish packets before others.
static bool echoes(uint64_t lanes, uint32_t warp, uint32_t lane) {
  char sent[LONGEST_ECHO], received[LONGEST_ECHO];
  uint32_t length = (warp + 29 * lane) % LONGEST_ECHO;
  for (uint32_t at = 0; at < length; at++)
    sent[at] = (char)(warp + 7 * lane + 13 * at);

  struct rpc_port port = rpc_open(lanes, ECHO);
  rpc_send_bytes(&port, sent, length);
  bool is_right = rpc_receive_bytes(&port, received, sizeof received) == length;
  rpc_close(&port);

  for (uint32_t at = 0; is_right && at < length; at++)
    is_right = received[at] == sent[at];
  return is_right;
}

static bool prints(uint64_t lanes, uint32_t warp, uint32_t lane) {
  struct {
    uint32_t warp, lane;
    const char *word;
  } arguments = {warp, lane, lane % 2 ? "right" : "left "};
  int printed = rpc_printf(lanes, "warp %7u lane %2u %s\n", &arguments, sizeof arguments);
  return printed == sizeof "warp 1234567 lane 12 right\n" - 1;
}

// Takes what libc's allocator would, while the kernel runs.
static bool gets_a_slab(uint64_t lanes, uint32_t warp) {
  uint64_t address = rpc_call(lanes, MALLOC, SLAB);
  if (!address)
    return false;
  uint32_t *first = (uint32_t *)address, *last = (uint32_t *)(address + SLAB) - 1;
  rpc_store(first, warp);
  rpc_store(last, ~warp);
  // Gives any other warp that was wrongly given this slab the time to write to it.
  bool is_right = increments(lanes, warp, 0) && address % SLAB == 0;
  is_right = is_right && rpc_load(first) == warp && rpc_load(last) == ~warp;
  rpc_post(lanes, FREE, address);
  return is_right;
}

__gpu_kernel void check_calls(uint32_t warps) {
  uint32_t warp = rpc_wave_id(), lane = __gpu_lane_id();
  if (warp >= warps)
    return;
  uint64_t all = ~0ull >> (64 - __gpu_num_lanes());
  tally(&check_tally.increments, increments(all, warp, lane));

  // Each warp splits in its own way, and both parts hold a port at once.
  bool is_in_first_part = (warp * 2654435761u >> lane % 32) & 1;
  uint64_t first_part = __gpu_ballot(all, is_in_first_part);
  if (is_in_first_part)
    tally(&check_tally.echoes, echoes(first_part, warp, lane));
  else
    tally(&check_tally.increments, increments(all & ~first_part, warp, lane));

  bool is_printer = lane == warp % 32 || lane == (warp + 13) % 32;
  uint64_t printers = __gpu_ballot(all, is_printer);
  if (is_printer)
    tally(&check_tally.prints, prints(printers, warp, lane));

  if (warp % WARPS_PER_ALLOCATOR == 0 && lane == 0)
    tally(&check_tally.slabs, gets_a_slab(1, warp));

  // The kernel may end before the server has seen this.
  rpc_post(all, NOOP, 0);
}

__gpu_kernel void check_round_trips(uint32_t count) {
  if (__gpu_lane_id() != 0)
    return;
  uint64_t word = 0;
  for (uint32_t trip = 0; trip < count; trip++)
    word = rpc_call(1, INCREMENT, word);
  check_tally.round_trips = (uint32_t)word;
}
