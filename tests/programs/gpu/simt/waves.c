// Runs the device client and the kernels of `jitport check-gpu` on one host thread.
//
// Each lane is a coroutine that runs by itself until it meets others, as on NVIDIA's GPUs. In
// every other wave the first lane runs last. This says nothing of a GPU's memory ordering.
#undef _FORTIFY_SOURCE // It refuses a jump to another stack.
#include <assert.h>
#include <setjmp.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>
#include <unistd.h>

#include "check.c"

// A sanitizer replaces the C library's jumps with ones that cannot change stacks.
#ifdef __x86_64__
#define _setjmp(buffer) __builtin_setjmp((void **)(buffer))
#define _longjmp(buffer, one) __builtin_longjmp((void **)(buffer), one)
#endif

enum { STACK_SIZE = 16 << 10 };

struct grid {
  void (*kernel)(uint32_t);
  uint32_t argument, width, resident_waves, blocks, threads_per_block;
  // Called once a wave has written the doorbell's mailbox, in place of `s_sendmsg`.
  void (*interrupt)(uint32_t event_id);
};

struct lane {
  jmp_buf resume;
  bool has_started;
  uint64_t meeting, value;
  char stack[STACK_SIZE];
};

struct wave {
  uint32_t id;
  uint64_t running, waiting, suspended;
  struct lane *lanes;
};

static struct grid grid;
static struct wave *wave;
static uint32_t lane_id;
static jmp_buf scheduler;
static uint64_t steps; // Stands still while every wave waits for the server.

static uint32_t thread_in_grid(void) { return wave->id * grid.width + lane_id; }
uint32_t __gpu_num_lanes(void) { return grid.width; }
uint32_t __gpu_lane_id(void) { return lane_id; }
uint32_t __gpu_num_threads_x(void) { return grid.threads_per_block; }
uint32_t __gpu_block_id_x(void) { return thread_in_grid() / grid.threads_per_block; }
uint32_t __gpu_thread_id_x(void) { return thread_in_grid() % grid.threads_per_block; }

[[gnu::noinline]] static void leave_lane(void) {
  if (!_setjmp(wave->lanes[lane_id].resume))
    _longjmp(scheduler, 1);
}

static void lane_main(void) {
  for (;;) {
    grid.kernel(grid.argument);
    wave->running &= ~(1ull << lane_id);
    leave_lane();
  }
}

[[gnu::noinline]] static void enter_lane(void) {
  struct lane *lane = &wave->lanes[lane_id];
  if (_setjmp(scheduler))
    return;
  if (lane->has_started)
    _longjmp(lane->resume, 1);
  lane->has_started = true;
  static ucontext_t start;
  getcontext(&start);
  start.uc_stack = (stack_t){.ss_sp = lane->stack, .ss_size = sizeof lane->stack};
  makecontext(&start, lane_main, 0);
  setcontext(&start);
}

void __gpu_thread_suspend(void) {
  wave->suspended |= 1ull << lane_id;
  leave_lane();
}

uint64_t waves_meet(uint64_t lanes, uint64_t value) {
  struct lane *self = &wave->lanes[lane_id];
  assert(lanes >> lane_id & 1 && (wave->running & lanes) == lanes);
  self->meeting = lanes;
  self->value = value;
  wave->waiting |= 1ull << lane_id;
  bool is_last = (wave->waiting & lanes) == lanes;
  for (uint64_t rest = lanes; is_last && rest; rest &= rest - 1) {
    struct lane *other = &wave->lanes[__builtin_ctzll(rest)];
    is_last = other->meeting == lanes;
    value |= other->value;
  }
  if (is_last) {
    for (uint64_t rest = lanes; rest; rest &= rest - 1)
      wave->lanes[__builtin_ctzll(rest)].value = value;
    wave->waiting &= ~lanes;
    steps++;
  }
  leave_lane();
  return self->value;
}

// A lane that has yet to write its packet when the port is handed over does so now, and is caught.
void waves_will_store(const void *address) {
  size_t port = ((uintptr_t)address - (uintptr_t)__llvm_rpc_client.outbox) / sizeof(uint32_t);
  if (port >= __llvm_rpc_client.port_count)
    return;
  union rpc_packet *packets = &__llvm_rpc_client.packets[port * grid.width], before[grid.width];
  memcpy(before, packets, sizeof before);
  __gpu_thread_suspend();
  assert(!memcmp(before, packets, sizeof before));
  steps++;
}

// Runs the current wave until all that is left of it waits for the server or another wave.
static void advance(void) {
  wave->suspended = 0;
  for (uint64_t ready; (ready = wave->running & ~wave->waiting & ~wave->suspended);) {
    lane_id = wave->id % 2 ? 63 - __builtin_clzll(ready) : __builtin_ctzll(ready);
    enter_lane();
  }
  assert(wave->suspended || !wave->running);
}

void waves_run(const struct grid *wanted) {
  grid = *wanted;
  uint32_t started = 0, count = grid.blocks * (grid.threads_per_block / grid.width);
  uint32_t resident = count < grid.resident_waves ? count : grid.resident_waves;
  struct wave *waves = calloc(resident, sizeof *waves);
  struct lane *lanes = calloc(resident * grid.width, sizeof *lanes);
  for (bool is_busy = true; is_busy;) {
    uint64_t steps_before = steps;
    is_busy = false;
    for (wave = waves; wave < waves + resident; wave++) {
      if (!wave->running && started < count)
        *wave = (struct wave){started++, ~0ull >> (64 - grid.width),
                              .lanes = lanes + (wave - waves) * grid.width};
      advance();
      is_busy |= wave->running || started < count;
    }
    const struct rpc_doorbell *doorbell = __llvm_rpc_client.doorbell;
    if (doorbell->mailbox && grid.interrupt && rpc_load(doorbell->mailbox) == doorbell->event_id)
      grid.interrupt(doorbell->event_id);
    if (steps == steps_before)
      usleep(20);
  }
  free(lanes);
  free(waves);
}

// Runs `check_calls` as the image whose planted client is at `client`, and returns its tally.
const void *waves_check(const void *client, uint32_t width, uint32_t resident_waves, uint32_t count,
                        void (*interrupt)(uint32_t)) {
  memcpy(&__llvm_rpc_client, client, sizeof __llvm_rpc_client);
  check_tally = (typeof(check_tally)){};
  waves_run(&(struct grid){check_calls, count, width, resident_waves, count, width, interrupt});
  return &check_tally;
}
