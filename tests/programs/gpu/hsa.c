// A mock of the HSA runtime: a machine with discrete GPUs, on which any call can be made to fail.
#include <hsa/amd_hsa_signal.h>
#include <hsa/hsa.h>
#include <hsa/hsa_ext_amd.h>
#include <pthread.h>
#include <time.h>

#include "mock.h"

// A function that gives something back does so before it fails, so the count stays exact.
#define MAY_FAIL()                                                                                 \
  if (is_turn_to_fail(__func__))                                                                   \
  return HSA_STATUS_ERROR_OUT_OF_RESOURCES
#define ENTER()                                                                                    \
  assert(users > 0);                                                                               \
  MAY_FAIL()
#define ANSWER(attribute, type, ...)                                                               \
  case attribute:                                                                                  \
    memcpy(value, &(type){__VA_ARGS__}, sizeof(type));                                             \
    return HSA_STATUS_SUCCESS
#define BEHIND(type, of) ((type *)(of).handle)

enum { TICKS_PER_SECOND = 25'000'000, MOST_BLOCKS = 64 };
enum {
  KERNARG = HSA_AMD_MEMORY_POOL_GLOBAL_FLAG_KERNARG_INIT,
  FINE = HSA_AMD_MEMORY_POOL_GLOBAL_FLAG_FINE_GRAINED,
  COARSE = HSA_AMD_MEMORY_POOL_GLOBAL_FLAG_COARSE_GRAINED,
};

struct pool {
  hsa_amd_segment_t segment;
  uint32_t flags;
  bool allocates;
};

// Each list of pools starts with those that must be passed over.
static const struct agent {
  char name[64];
  hsa_device_type_t type;
  uint32_t width, compute_units, waves_each, pool_count;
  struct pool pools[4];
} agents[] = {
    {"a CPU without memory", HSA_DEVICE_TYPE_CPU},
    {"gfx90a", HSA_DEVICE_TYPE_GPU, 64, 3, 8, 4,
     {{HSA_AMD_SEGMENT_GROUP}, {.flags = FINE, true}, {.flags = COARSE}, {.flags = COARSE, true}}},
    {"a CPU", HSA_DEVICE_TYPE_CPU, .pool_count = 4,
     {{.flags = COARSE, true}, {.flags = FINE}, {.flags = FINE, true}, {.flags = KERNARG | FINE}}},
    {"a DSP", HSA_DEVICE_TYPE_DSP},
    {"gfx1100", HSA_DEVICE_TYPE_GPU, 32, 130, 32, 1, {{.flags = COARSE, true}}},
};
static const struct pool *const host_pool = &agents[2].pools[2];

static atomic_int users;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

hsa_status_t hsa_init(void) {
  MAY_FAIL();
  users++, held++;
  return HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_shut_down(void) {
  assert(users > 0 && (users > 1 || held == 1));
  users--, held--;
  MAY_FAIL();
  return HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_system_get_info(hsa_system_info_t attribute, void *value) {
  ENTER();
  switch ((int)attribute) {
    ANSWER(HSA_SYSTEM_INFO_TIMESTAMP_FREQUENCY, uint64_t, TICKS_PER_SECOND);
  }
  abort();
}

// Agents and memory.

hsa_status_t hsa_iterate_agents(hsa_status_t (*visit)(hsa_agent_t, void *), void *data) {
  ENTER();
  hsa_status_t status = HSA_STATUS_SUCCESS;
  for (size_t at = 0; !status && at < sizeof agents / sizeof *agents; at++)
    status = visit((hsa_agent_t){(uint64_t)&agents[at]}, data);
  return status;
}

hsa_status_t hsa_agent_get_info(hsa_agent_t of, hsa_agent_info_t attribute, void *value) {
  ENTER();
  const struct agent *agent = BEHIND(struct agent, of);
  switch ((int)attribute) {
    ANSWER(HSA_AGENT_INFO_DEVICE, hsa_device_type_t, agent->type);
    ANSWER(HSA_AGENT_INFO_WAVEFRONT_SIZE, uint32_t, has_quirk("width 48") ? 48 : agent->width);
    ANSWER(HSA_AMD_AGENT_INFO_COMPUTE_UNIT_COUNT, uint32_t, agent->compute_units);
    ANSWER(HSA_AMD_AGENT_INFO_MAX_WAVES_PER_CU, uint32_t, agent->waves_each);
  }
  assert(attribute == HSA_AGENT_INFO_NAME);
  memcpy(value, agent->name, sizeof agent->name);
  return HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_amd_agent_iterate_memory_pools(
    hsa_agent_t of, hsa_status_t (*visit)(hsa_amd_memory_pool_t, void *), void *data) {
  ENTER();
  const struct agent *agent = BEHIND(struct agent, of);
  hsa_status_t status = HSA_STATUS_SUCCESS;
  for (uint32_t at = 0; !status && at < agent->pool_count; at++)
    if (&agent->pools[at] != host_pool || !has_quirk("no fine-grained memory"))
      status = visit((hsa_amd_memory_pool_t){(uint64_t)&agent->pools[at]}, data);
  return status;
}

hsa_status_t hsa_amd_memory_pool_get_info(hsa_amd_memory_pool_t of,
                                          hsa_amd_memory_pool_info_t attribute, void *value) {
  ENTER();
  const struct pool *pool = BEHIND(struct pool, of);
  assert(attribute == HSA_AMD_MEMORY_POOL_INFO_SEGMENT || pool->segment == HSA_AMD_SEGMENT_GLOBAL);
  switch ((int)attribute) {
    ANSWER(HSA_AMD_MEMORY_POOL_INFO_SEGMENT, hsa_amd_segment_t, pool->segment);
    ANSWER(HSA_AMD_MEMORY_POOL_INFO_GLOBAL_FLAGS, uint32_t, pool->flags);
    ANSWER(HSA_AMD_MEMORY_POOL_INFO_RUNTIME_ALLOC_ALLOWED, bool, pool->allocates);
  }
  abort();
}

static struct block {
  char *start;
  const struct pool *pool;
  const struct agent *allowed;
} blocks[MOST_BLOCKS];

static struct block *block_at(const void *start) {
  for (struct block *block = blocks; block < blocks + MOST_BLOCKS; block++)
    if (block->start == start)
      return block;
  abort();
}

hsa_status_t hsa_amd_memory_pool_allocate(hsa_amd_memory_pool_t from, size_t size, uint32_t flags,
                                          void **start) {
  ENTER();
  const struct pool *pool = BEHIND(struct pool, from);
  assert(pool->allocates && (pool == host_pool || pool->flags == COARSE) && size && !flags);
  if (size > 1 << 30)
    return HSA_STATUS_ERROR_INVALID_ALLOCATION;
  *start = aligned_alloc(4096, (size + 4095) / 4096 * 4096);
  if (pool == host_pool)
    memset(*start, 0xa5, size);
  pthread_mutex_lock(&lock);
  *block_at(nullptr) = (struct block){*start, pool};
  pthread_mutex_unlock(&lock);
  held++;
  return HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_amd_agents_allow_access(uint32_t count, const hsa_agent_t *allowed,
                                         const uint32_t *flags, const void *start) {
  ENTER();
  assert(count == 1 && !flags);
  const struct agent *agent = BEHIND(struct agent, *allowed);
  pthread_mutex_lock(&lock);
  struct block *block = block_at(start);
  assert(block->pool == host_pool || block->pool == &agent->pools[agent->pool_count - 1]);
  block->allowed = agent;
  pthread_mutex_unlock(&lock);
  return HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_amd_memory_pool_free(void *start) {
  assert(start);
  pthread_mutex_lock(&lock);
  *block_at(start) = (struct block){};
  pthread_mutex_unlock(&lock);
  free(start);
  held--;
  ENTER();
  return HSA_STATUS_SUCCESS;
}

// Executables. Each has at most one variable, whose handle is the executable's.

struct symbol {
  hsa_symbol_kind_t kind;
  uint32_t size;
  alignas(8) char bytes[4096];
};

struct executable {
  struct symbol client, kernels[4];
  const struct agent *agent;
  uint32_t kernel_count;
};

hsa_executable_t mock_executable(hsa_agent_t agent, uint32_t client_size) {
  struct executable *executable = calloc(1, sizeof *executable);
  executable->agent = BEHIND(struct agent, agent);
  executable->client = (struct symbol){HSA_SYMBOL_KIND_VARIABLE, client_size};
  return (hsa_executable_t){(uint64_t)executable};
}

void mock_add_kernel(hsa_executable_t to, const char descriptor[64]) {
  struct executable *executable = BEHIND(struct executable, to);
  struct symbol *kernel = &executable->kernels[executable->kernel_count++];
  *kernel = (struct symbol){HSA_SYMBOL_KIND_KERNEL, 64};
  memcpy(kernel->bytes, descriptor, 64);
}

// The client as planted, once it is seen to lead to a buffer that its GPU can share.
const char *mock_client(hsa_executable_t of) {
  const struct executable *executable = BEHIND(struct executable, of);
  pthread_mutex_lock(&lock);
  const struct block *buffer = block_at(((void *const *)executable->client.bytes)[1]);
  assert(buffer->pool == host_pool && buffer->allowed == executable->agent);
  pthread_mutex_unlock(&lock);
  return executable->client.bytes;
}

hsa_status_t hsa_executable_get_info(hsa_executable_t, hsa_executable_info_t attribute,
                                     void *value) {
  ENTER();
  switch ((int)attribute) {
    ANSWER(HSA_EXECUTABLE_INFO_STATE, hsa_executable_state_t, HSA_EXECUTABLE_STATE_FROZEN);
  }
  abort();
}

hsa_status_t hsa_executable_get_symbol_by_name(hsa_executable_t of, const char *name,
                                               const hsa_agent_t *agent,
                                               hsa_executable_symbol_t *symbol) {
  ENTER();
  const struct executable *executable = BEHIND(struct executable, of);
  if (strcmp(name, "__llvm_rpc_client") || !executable->client.size || !agent ||
      BEHIND(struct agent, *agent) != executable->agent)
    return HSA_STATUS_ERROR_INVALID_SYMBOL_NAME;
  symbol->handle = of.handle;
  return HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_executable_iterate_agent_symbols(
    hsa_executable_t of, hsa_agent_t agent,
    hsa_status_t (*visit)(hsa_executable_t, hsa_agent_t, hsa_executable_symbol_t, void *),
    void *data) {
  ENTER();
  const struct executable *executable = BEHIND(struct executable, of);
  assert(BEHIND(struct agent, agent) == executable->agent);
  hsa_status_t status = visit(of, agent, (hsa_executable_symbol_t){of.handle}, data);
  for (uint32_t at = 0; !status && at < executable->kernel_count; at++)
    status = visit(of, agent, (hsa_executable_symbol_t){(uint64_t)&executable->kernels[at]}, data);
  return status;
}

hsa_status_t hsa_executable_symbol_get_info(hsa_executable_symbol_t of,
                                            hsa_executable_symbol_info_t attribute, void *value) {
  ENTER();
  const struct symbol *symbol = BEHIND(struct symbol, of);
  switch ((int)attribute) {
    ANSWER(HSA_EXECUTABLE_SYMBOL_INFO_TYPE, hsa_symbol_kind_t, symbol->kind);
  }
  assert((symbol->kind == HSA_SYMBOL_KIND_KERNEL) ==
         (attribute == HSA_EXECUTABLE_SYMBOL_INFO_KERNEL_OBJECT));
  switch ((int)attribute) {
    ANSWER(HSA_EXECUTABLE_SYMBOL_INFO_KERNEL_OBJECT, uint64_t, ON_DEVICE(symbol->bytes));
    ANSWER(HSA_EXECUTABLE_SYMBOL_INFO_VARIABLE_ADDRESS, uint64_t, ON_DEVICE(symbol->bytes));
    ANSWER(HSA_EXECUTABLE_SYMBOL_INFO_VARIABLE_SIZE, uint32_t, symbol->size);
  }
  abort();
}

hsa_status_t hsa_memory_copy(void *to, const void *from, size_t size) {
  ENTER();
  if (to != ON_HOST(to))
    assert(size <= ((struct symbol *)(ON_HOST(to) - offsetof(struct symbol, bytes)))->size);
  memcpy(ON_HOST(to), ON_HOST(from), size);
  return HSA_STATUS_SUCCESS;
}

// Signals. As with ROCr, a sleeper does not notice a change that is made to the value directly.

static pthread_cond_t any_signal = PTHREAD_COND_INITIALIZER;
static uint64_t mailbox;
static atomic_ullong last_timeout;

uint64_t mock_last_timeout(void) { return last_timeout; }

void mock_interrupt(uint32_t) {
  pthread_mutex_lock(&lock);
  mailbox = 0;
  pthread_cond_broadcast(&any_signal);
  pthread_mutex_unlock(&lock);
}

hsa_status_t hsa_amd_signal_create(hsa_signal_value_t value, uint32_t consumer_count,
                                   const hsa_agent_t *, uint64_t attributes, hsa_signal_t *signal) {
  ENTER();
  assert(!consumer_count && !attributes);
  amd_signal_t *record = aligned_alloc(alignof(amd_signal_t), sizeof *record);
  *record = (amd_signal_t){
      .kind = has_quirk("doorbell signals") ? AMD_SIGNAL_KIND_DOORBELL : AMD_SIGNAL_KIND_USER,
      .value = value,
      .event_mailbox_ptr = (uint64_t)&mailbox,
      .event_id = 77,
  };
  signal->handle = (uint64_t)record;
  held++;
  return HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_signal_destroy(hsa_signal_t signal) {
  free(BEHIND(amd_signal_t, signal));
  held--;
  ENTER();
  return HSA_STATUS_SUCCESS;
}

void hsa_signal_add_screlease(hsa_signal_t signal, hsa_signal_value_t value) {
  __atomic_fetch_add(&BEHIND(amd_signal_t, signal)->value, value, __ATOMIC_RELEASE);
  mock_interrupt(0);
}

hsa_signal_value_t hsa_signal_wait_scacquire(hsa_signal_t signal, hsa_signal_condition_t condition,
                                             hsa_signal_value_t compared, uint64_t ticks,
                                             hsa_wait_state_t state) {
  assert(condition == HSA_SIGNAL_CONDITION_NE && state == HSA_WAIT_STATE_BLOCKED);
  last_timeout = ticks;
  struct timespec deadline;
  clock_gettime(CLOCK_REALTIME, &deadline);
  deadline.tv_nsec += ticks % TICKS_PER_SECOND * (1'000'000'000 / TICKS_PER_SECOND);
  deadline.tv_sec += ticks / TICKS_PER_SECOND + deadline.tv_nsec / 1'000'000'000;
  deadline.tv_nsec %= 1'000'000'000;

  volatile int64_t *value = &BEHIND(amd_signal_t, signal)->value;
  pthread_mutex_lock(&lock);
  if (__atomic_load_n(value, __ATOMIC_ACQUIRE) == compared)
    pthread_cond_timedwait(&any_signal, &lock, &deadline);
  pthread_mutex_unlock(&lock);
  return __atomic_load_n(value, __ATOMIC_ACQUIRE);
}
