// What the adapters' tests share.
#pragma once

#include "../c/check.h"

// The default has guarded views where the CPU has protection keys.
static const jitport_strategy STRATEGIES[] = {0, JITPORT_STRATEGY_TWO_VIEWS,
                                              JITPORT_STRATEGY_FLIPPED_PAGES};

static inline jitport_heap_options heap_options(jitport_strategy strategy, size_t budget) {
  jitport_heap_options options;
  memset(&options, 0, sizeof options);
  options.size = sizeof options, options.strategy = strategy, options.budget = budget;
  return options;
}

static inline jitport_heap *new_heap(jitport_strategy strategy, size_t budget) {
  jitport_heap_options options = heap_options(strategy, budget);
  jitport_heap *heap;
  OK(jitport_heap_new(&options, &heap));
  return heap;
}

static inline jitport_heap_info describe(const jitport_heap *heap) {
  jitport_heap_info info;
  info.size = sizeof info;
  OK(jitport_heap_describe(heap, &info));
  return info;
}

static inline const jitport_heap *shared_heap(void) {
  const jitport_heap *heap;
  OK(jitport_heap_shared(&heap));
  return heap;
}

static inline bool last_error_has(const char *text) {
  return strstr(jitport_last_error()->message, text);
}

// Runs the statements in a forked child, and waits for it.
#define IN_A_CHILD(...)                                                                            \
  do {                                                                                             \
    pid_t child = fork();                                                                          \
    if (child == 0) {                                                                              \
      __VA_ARGS__;                                                                                 \
      _exit(0);                                                                                    \
    }                                                                                              \
    await_success(child);                                                                          \
  } while (0)
