// Stands in for libhsakmt, the library through which ROCr reaches AMD's kernel driver, so that the
// real ROCr runs on a machine without one.
//
// It describes one node: a CPU, with an integrated GPU if STAND_IN_GPU is set. That GPU is a
// gfx801, for which ROCr loads code into system memory without using a queue. It runs nothing.
#include <errno.h>
#include <hsakmt.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

#define SUCCEEDS(name, ...)                                                                        \
  HSAKMT_STATUS name(__VA_ARGS__) { return HSAKMT_STATUS_SUCCESS; }

enum { MOST_EVENTS = 256, MOST_BLOCKS = 256 };

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t any_event = PTHREAD_COND_INITIALIZER;

static struct event {
  HsaEvent public;
  uint64_t mailbox;
  bool is_in_use, is_set;
} events[MOST_EVENTS];

static struct block {
  char *start;
  size_t size;
} blocks[MOST_BLOCKS];

// What the test sees.

// The GPU's interrupt. As in the kernel, it sets an event only if its mailbox has been written.
void stand_in_interrupt(uint32_t event_id) {
  pthread_mutex_lock(&lock);
  struct event *event = &events[event_id % MOST_EVENTS];
  if (__atomic_exchange_n(&event->mailbox, UINT64_MAX, __ATOMIC_ACQUIRE) != UINT64_MAX)
    event->is_set = true;
  pthread_cond_broadcast(&any_event);
  pthread_mutex_unlock(&lock);
}

// Threads that wait for one event. ROCr's own thread waits for several.
static atomic_int sleepers;
int stand_in_sleepers(void) { return sleepers; }

static atomic_int opened;
int stand_in_is_open(void) { return opened; }

int stand_in_blocks(void) {
  int count = 0;
  pthread_mutex_lock(&lock);
  for (struct block *block = blocks; block < blocks + MOST_BLOCKS; block++)
    count += block->start != nullptr;
  pthread_mutex_unlock(&lock);
  return count;
}

// The machine.

HSAKMT_STATUS hsaKmtOpenKFD(void) {
  opened++;
  return HSAKMT_STATUS_SUCCESS;
}

HSAKMT_STATUS hsaKmtCloseKFD(void) {
  opened--;
  return HSAKMT_STATUS_SUCCESS;
}

HSAKMT_STATUS hsaKmtGetVersion(HsaVersionInfo *version) {
  *version = (HsaVersionInfo){1, 6};
  return HSAKMT_STATUS_SUCCESS;
}

HSAKMT_STATUS hsaKmtAcquireSystemProperties(HsaSystemProperties *system) {
  *system = (HsaSystemProperties){.NumNodes = 1};
  return HSAKMT_STATUS_SUCCESS;
}

HSAKMT_STATUS hsaKmtGetNodeProperties(HSAuint32, HsaNodeProperties *node) {
  *node = (HsaNodeProperties){.NumCPUCores = 2, .NumMemoryBanks = 1};
  if (getenv("STAND_IN_GPU")) {
    node->EngineId.ui32.Major = 8;
    node->EngineId.ui32.Stepping = 1;
    node->Capability.ui32.HSAMMUPresent = 1;
    node->NumFComputeCores = 8;
    node->NumSIMDPerCU = 4;
    node->MaxWavesPerSIMD = 10;
    node->WaveFrontSize = 64;
    node->NumShaderBanks = node->NumArrays = 1;
  }
  return HSAKMT_STATUS_SUCCESS;
}

HSAKMT_STATUS hsaKmtGetNodeMemoryProperties(HSAuint32, HSAuint32, HsaMemoryProperties *bank) {
  *bank = (HsaMemoryProperties){.HeapType = HSA_HEAPTYPE_SYSTEM, .SizeInBytes = 1 << 30};
  return HSAKMT_STATUS_SUCCESS;
}

HSAKMT_STATUS hsaKmtGetClockCounters(HSAuint32, HsaClockCounters *clocks) {
  // Not a gigahertz, so that ticks cannot be mistaken for nanoseconds.
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  uint64_t ticks = now.tv_sec * 100'000'000ull + now.tv_nsec / 10;
  *clocks = (HsaClockCounters){ticks, ticks, ticks, 100'000'000};
  return HSAKMT_STATUS_SUCCESS;
}

HSAKMT_STATUS hsaKmtGetXNACKMode(HSAint32 *is_on) {
  *is_on = false;
  return HSAKMT_STATUS_SUCCESS;
}

SUCCEEDS(hsaKmtReleaseSystemProperties, void)
SUCCEEDS(hsaKmtRuntimeEnable, void *, bool)
SUCCEEDS(hsaKmtRuntimeDisable, void)
SUCCEEDS(hsaKmtGetNodeCacheProperties, HSAuint32, HSAuint32, HSAuint32, HsaCacheProperties *)
SUCCEEDS(hsaKmtGetNodeIoLinkProperties, HSAuint32, HSAuint32, HsaIoLinkProperties *)
SUCCEEDS(hsaKmtSetMemoryPolicy, HSAuint32, HSAuint32, HSAuint32, void *, HSAuint64)
SUCCEEDS(hsaKmtSetTrapHandler, HSAuint32, void *, HSAuint64, void *, HSAuint64)

// Memory.

static struct block *block_at(const void *start) {
  for (struct block *block = blocks; block < blocks + MOST_BLOCKS; block++)
    if (block->start == start)
      return block;
  return nullptr;
}

HSAKMT_STATUS hsaKmtAllocMemory(HSAuint32, HSAuint64 size, HsaMemFlags, void **start) {
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  pthread_mutex_lock(&lock);
  struct block *block = block_at(nullptr);
  *start = block ? mmap(nullptr, size, PROT_READ | PROT_WRITE, flags, -1, 0) : MAP_FAILED;
  if (*start != MAP_FAILED)
    *block = (struct block){*start, size};
  pthread_mutex_unlock(&lock);
  return *start == MAP_FAILED ? HSAKMT_STATUS_NO_MEMORY : HSAKMT_STATUS_SUCCESS;
}

HSAKMT_STATUS hsaKmtFreeMemory(void *start, HSAuint64) {
  pthread_mutex_lock(&lock);
  struct block *block = start ? block_at(start) : nullptr;
  if (block) {
    munmap(start, block->size);
    *block = (struct block){};
  }
  pthread_mutex_unlock(&lock);
  return block ? HSAKMT_STATUS_SUCCESS : HSAKMT_STATUS_INVALID_PARAMETER;
}

HSAKMT_STATUS hsaKmtQueryPointerInfo(const void *pointer, HsaPointerInfo *info) {
  *info = (HsaPointerInfo){.Type = HSA_POINTER_UNKNOWN};
  pthread_mutex_lock(&lock);
  for (struct block *block = blocks; block < blocks + MOST_BLOCKS; block++)
    if ((uintptr_t)pointer - (uintptr_t)block->start < block->size)
      *info = (HsaPointerInfo){.Type = HSA_POINTER_ALLOCATED,
                               .CPUAddress = block->start,
                               .GPUAddress = (uintptr_t)block->start,
                               .SizeInBytes = block->size};
  pthread_mutex_unlock(&lock);
  return info->CPUAddress ? HSAKMT_STATUS_SUCCESS : HSAKMT_STATUS_ERROR;
}

HSAKMT_STATUS hsaKmtMapMemoryToGPU(void *start, HSAuint64, HSAuint64 *on_gpu) {
  if (on_gpu)
    *on_gpu = (uintptr_t)start;
  return HSAKMT_STATUS_SUCCESS;
}

HSAKMT_STATUS hsaKmtMapMemoryToGPUNodes(void *start, HSAuint64 size, HSAuint64 *on_gpu,
                                        HsaMemMapFlags, HSAuint64, HSAuint32 *) {
  return hsaKmtMapMemoryToGPU(start, size, on_gpu);
}

SUCCEEDS(hsaKmtUnmapMemoryToGPU, void *)
SUCCEEDS(hsaKmtRegisterMemoryWithFlags, void *, HSAuint64, HsaMemFlags)
SUCCEEDS(hsaKmtDeregisterMemory, void *)

// Events. Each is reset by the wait that it ends.

HSAKMT_STATUS hsaKmtCreateEvent(HsaEventDescriptor *wanted, bool, bool is_set, HsaEvent **created) {
  pthread_mutex_lock(&lock);
  uint32_t id = 1;
  while (id < MOST_EVENTS && events[id].is_in_use)
    id++;
  if (id < MOST_EVENTS) {
    HsaEventData data = {.EventType = wanted->EventType, .HWData2 = (uintptr_t)&events[id].mailbox};
    events[id] = (struct event){{id, data}, UINT64_MAX, .is_in_use = true, .is_set = is_set};
    *created = &events[id].public;
  }
  pthread_mutex_unlock(&lock);
  return id < MOST_EVENTS ? HSAKMT_STATUS_SUCCESS : HSAKMT_STATUS_OUT_OF_RESOURCES;
}

HSAKMT_STATUS hsaKmtDestroyEvent(HsaEvent *event) {
  pthread_mutex_lock(&lock);
  if (event)
    events[event->EventId].is_in_use = false;
  pthread_mutex_unlock(&lock);
  return HSAKMT_STATUS_SUCCESS;
}

HSAKMT_STATUS hsaKmtSetEvent(HsaEvent *event) {
  pthread_mutex_lock(&lock);
  events[event->EventId].is_set = true;
  pthread_cond_broadcast(&any_event);
  pthread_mutex_unlock(&lock);
  return HSAKMT_STATUS_SUCCESS;
}

static bool take_any(HsaEvent *awaited[], uint32_t count) {
  bool any = false;
  for (uint32_t at = 0; at < count; at++) {
    any |= events[awaited[at]->EventId].is_set;
    events[awaited[at]->EventId].is_set = false;
  }
  return any;
}

HSAKMT_STATUS hsaKmtWaitOnMultipleEvents(HsaEvent *awaited[], HSAuint32 count, bool,
                                         HSAuint32 milliseconds) {
  // A test of wake-ups must not pass because the sleeper timed out.
  if (getenv("STAND_IN_NO_TIMEOUTS"))
    milliseconds = UINT32_MAX;
  struct timespec deadline;
  clock_gettime(CLOCK_REALTIME, &deadline);
  uint64_t nanoseconds = deadline.tv_nsec + milliseconds * 1'000'000ull;
  deadline.tv_sec += nanoseconds / 1'000'000'000;
  deadline.tv_nsec = nanoseconds % 1'000'000'000;

  pthread_mutex_lock(&lock);
  bool timed_out = false;
  while (!timed_out && !take_any(awaited, count))
    timed_out = pthread_cond_timedwait(&any_event, &lock, &deadline) == ETIMEDOUT;
  pthread_mutex_unlock(&lock);
  return timed_out ? HSAKMT_STATUS_WAIT_TIMEOUT : HSAKMT_STATUS_SUCCESS;
}

HSAKMT_STATUS hsaKmtWaitOnEvent(HsaEvent *event, HSAuint32 milliseconds) {
  sleepers++;
  HSAKMT_STATUS status = hsaKmtWaitOnMultipleEvents(&event, event != nullptr, true, milliseconds);
  sleepers--;
  return status;
}

// What ROCr imports, and can do without.

static HSAKMT_STATUS unsupported(void) { return HSAKMT_STATUS_NOT_SUPPORTED; }
#define UNSUPPORTED(name) [[gnu::alias("unsupported")]] typeof(name) name;

UNSUPPORTED(hsaKmtAllocQueueGWS)
UNSUPPORTED(hsaKmtCreateQueue)
UNSUPPORTED(hsaKmtDestroyQueue)
UNSUPPORTED(hsaKmtGetTileConfig)
UNSUPPORTED(hsaKmtRegisterGraphicsHandleToNodes)
UNSUPPORTED(hsaKmtRegisterSharedHandle)
UNSUPPORTED(hsaKmtRegisterSharedHandleToNodes)
UNSUPPORTED(hsaKmtSVMGetAttr)
UNSUPPORTED(hsaKmtSVMSetAttr)
UNSUPPORTED(hsaKmtSetMemoryUserData)
UNSUPPORTED(hsaKmtSetQueueCUMask)
UNSUPPORTED(hsaKmtSetXNACKMode)
UNSUPPORTED(hsaKmtShareMemory)
UNSUPPORTED(hsaKmtUpdateQueue)
