// Takes the place of clang's header, so that device code compiles for the host. See waves.c.
#pragma once

#include <stdint.h>

#define __gpu_kernel

uint32_t __gpu_num_lanes(void);
uint32_t __gpu_lane_id(void);
uint32_t __gpu_block_id_x(void);
uint32_t __gpu_num_threads_x(void);
uint32_t __gpu_thread_id_x(void);
void __gpu_thread_suspend(void);

// Waits for all of `lanes`, and returns the bitwise or of their values.
uint64_t waves_meet(uint64_t lanes, uint64_t value);

// Called before each atomic store.
void waves_will_store(const void *address);
#define __scoped_atomic_store_n(address, value, order, scope)                                      \
  (waves_will_store(address), __atomic_store_n(address, value, order))

static inline bool __gpu_is_first_in_lane(uint64_t lanes) {
  return __gpu_lane_id() == __builtin_ctzll(lanes);
}

static inline void __gpu_sync_lane(uint64_t lanes) { waves_meet(lanes, 0); }

static inline uint64_t __gpu_ballot(uint64_t lanes, bool vote) {
  return waves_meet(lanes, (uint64_t)vote << __gpu_lane_id());
}

static inline uint32_t __gpu_read_first_lane_u32(uint64_t lanes, uint32_t value) {
  return waves_meet(lanes, __gpu_is_first_in_lane(lanes) ? value : 0);
}
