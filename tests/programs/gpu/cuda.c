// A mock of the CUDA driver. It reads a module's names and sizes from its PTX, and runs the
// kernels of `jitport check-gpu` from their C source, one at a time.
//
// It takes the liberties that the real one may: allocating and freeing wait for the running kernel,
// a copy lands only when its stream is waited for, and the device has its own address for host
// memory.
#define _GNU_SOURCE
#include <cuda.h>
#include <pthread.h>
#include <sys/mman.h>

#include "mock.h"
#include "simt/waves.c"

// A function that gives something back does so before it fails, so the count stays exact.
#define MAY_FAIL()                                                                                 \
  if (is_turn_to_fail(__func__))                                                                   \
  return CUDA_ERROR_OUT_OF_MEMORY
#define ENTER()                                                                                    \
  assert(depth > 0 && current[depth - 1]->users > 0);                                              \
  MAY_FAIL()

enum { WARP = 32, WARPS_EACH = 16, MOST_BLOCKS = 64 };

static struct CUctx_st {
  const char *name;
  int major, minor, multiprocessors;
  atomic_int users;
} gpus[] = {{"Mock GPU", 9, 0, 4}, {"Older\nmock GPU", 6, 1, 2}};

static thread_local CUcontext current[8];
static thread_local int depth;
static atomic_bool is_running;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static void wait_for_kernel(void) {
  while (is_running)
    usleep(100);
}

CUresult cuGetErrorName(CUresult status, const char **name) {
  *name = status == CUDA_ERROR_ILLEGAL_ADDRESS ? "CUDA_ERROR_ILLEGAL_ADDRESS" : nullptr;
  return *name ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

// Devices and contexts.

CUresult cuInit(unsigned flags) {
  assert(!flags);
  MAY_FAIL();
  return has_quirk("no GPU") ? CUDA_ERROR_NO_DEVICE : CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int *version) {
  MAY_FAIL();
  *version = 12040;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int *count) {
  MAY_FAIL();
  *count = sizeof gpus / sizeof *gpus;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
  MAY_FAIL();
  *device = ordinal;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetName(char *name, int capacity, CUdevice device) {
  MAY_FAIL();
  snprintf(name, capacity, "%s", gpus[device].name);
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
  MAY_FAIL();
  const int values[CU_DEVICE_ATTRIBUTE_MAX] = {
      [CU_DEVICE_ATTRIBUTE_WARP_SIZE] = WARP,
      [CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT] = gpus[device].multiprocessors,
      [CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR] = WARP * WARPS_EACH,
      [CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR] = gpus[device].major,
      [CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR] = gpus[device].minor,
  };
  *value = values[attribute];
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
  MAY_FAIL();
  *context = &gpus[device];
  gpus[device].users++, held++;
  return CUDA_SUCCESS;
}

static void forget_all_blocks(void);

CUresult cuDevicePrimaryCtxRelease(CUdevice device) {
  assert(gpus[device].users > 0);
  gpus[device].users--, held--;
  // A context takes its memory with it. That counts as a leak unless it could not be entered.
  if (!gpus[device].users && failed_call && strstr(failed_call, "cuCtxPushCurrent"))
    forget_all_blocks();
  MAY_FAIL();
  return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
  MAY_FAIL();
  assert(context->users > 0 && depth < 8);
  current[depth++] = context;
  return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext *context) {
  assert(depth > 0);
  *context = current[--depth];
  MAY_FAIL();
  return CUDA_SUCCESS;
}

// How many contexts this thread has pushed and not popped.
int mock_depth(void) { return depth; }

CUresult cuCtxGetDevice(CUdevice *device) {
  ENTER();
  *device = current[depth - 1] - gpus;
  return CUDA_SUCCESS;
}

// Memory.

static struct block {
  char *on_device, *on_host;
  size_t size;
} blocks[MOST_BLOCKS];

static void remember(struct block new) {
  pthread_mutex_lock(&lock);
  struct block *block = blocks;
  while (block->size)
    assert(++block < blocks + MOST_BLOCKS);
  *block = new;
  pthread_mutex_unlock(&lock);
  held++;
}

static struct block *block_at(const void *on_device, const void *on_host) {
  pthread_mutex_lock(&lock);
  struct block *block = blocks;
  while (on_device ? block->on_device != on_device : block->on_host != on_host)
    assert(++block < blocks + MOST_BLOCKS);
  pthread_mutex_unlock(&lock);
  return block;
}

static void forget(struct block *block) {
  wait_for_kernel();
  pthread_mutex_lock(&lock);
  munmap(block->on_device, block->size);
  if (block->on_host)
    munmap(block->on_host, block->size);
  *block = (struct block){};
  pthread_mutex_unlock(&lock);
  held--;
}

static void forget_all_blocks(void) {
  for (struct block *block = blocks; block < blocks + MOST_BLOCKS; block++)
    if (block->size)
      forget(block);
}

CUresult cuMemHostAlloc(void **start, size_t size, unsigned flags) {
  ENTER();
  assert(flags & CU_MEMHOSTALLOC_DEVICEMAP && !(flags & CU_MEMHOSTALLOC_WRITECOMBINED));
  *start = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  memset(*start, 0xa5, size);
  // An old size of 0 asks for a second view.
  remember((struct block){mremap(*start, 0, size, MREMAP_MAYMOVE), *start, size});
  return CUDA_SUCCESS;
}

CUresult cuMemHostGetDevicePointer(CUdeviceptr *address, void *start, unsigned flags) {
  ENTER();
  assert(!flags);
  *address = (CUdeviceptr)block_at(nullptr, start)->on_device;
  return CUDA_SUCCESS;
}

CUresult cuMemFreeHost(void *start) {
  forget(block_at(nullptr, start));
  ENTER();
  return CUDA_SUCCESS;
}

// Only every other block is aligned as libc needs.
CUresult cuMemAlloc(CUdeviceptr *start, size_t size) {
  ENTER();
  wait_for_kernel();
  if (size > 1 << 30)
    return CUDA_ERROR_OUT_OF_MEMORY;
  static atomic_uint count;
  size_t room = size + 2 * SLAB;
  char *low = mmap(nullptr, room, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  char *block = __builtin_align_up(low + 1, +SLAB) + (count++ % 2 ? 0 : 64 << 10);
  munmap(low, block - low);
  munmap(block + size, low + room - (block + size));
  remember((struct block){block, nullptr, size});
  *start = (CUdeviceptr)block;
  return CUDA_SUCCESS;
}

CUresult cuMemFree(CUdeviceptr start) {
  forget(block_at((void *)start, nullptr));
  ENTER();
  return CUDA_SUCCESS;
}

// Modules.

struct CUmod_st {
  char *ptx;
  CUcontext context;
  alignas(8) char client[4096], tally[sizeof check_tally];
  struct CUfunc_st {
    CUmodule module;
    void (*kernel)(uint32_t);
  } calls, round_trips;
};

CUresult cuModuleLoadData(CUmodule *loaded, const void *ptx) {
  ENTER();
  CUmodule module = *loaded = malloc(sizeof *module);
  *module = (struct CUmod_st){strdup(ptx), current[depth - 1], .calls = {module, check_calls},
                              .round_trips = {module, check_round_trips}};
  held++;
  return CUDA_SUCCESS;
}

CUresult cuModuleUnload(CUmodule module) {
  wait_for_kernel();
  free(module->ptx);
  free(module);
  held--;
  ENTER();
  return CUDA_SUCCESS;
}

char *mock_client(CUmodule module) { return module->client; }

// What follows the declaration of `name` in the module's PTX.
static const char *declaration(CUmodule module, const char *format, const char *name) {
  assert(module->context == current[depth - 1]);
  char wanted[128];
  int length = snprintf(wanted, sizeof wanted, format, name);
  const char *found = strstr(module->ptx, wanted);
  return found ? found + length : nullptr;
}

CUresult cuModuleGetGlobal(CUdeviceptr *address, size_t *size, CUmodule module, const char *name) {
  ENTER();
  const char *count = declaration(module, ".b8 %s[", name);
  if (!count)
    return CUDA_ERROR_NOT_FOUND;
  *size = atoi(count);
  *address = ON_DEVICE(strcmp(name, "check_tally") ? module->client : module->tally);
  return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
  ENTER();
  if (!declaration(module, ".entry %s(", name))
    return CUDA_ERROR_NOT_FOUND;
  *function = strcmp(name, "check_calls") ? &module->round_trips : &module->calls;
  return CUDA_SUCCESS;
}

// Streams. Kernels run on the default one, and copies of the client on others.

struct CUstream_st {
  char *to, staged[4096];
  size_t size;
};

CUresult cuStreamCreate(CUstream *stream, unsigned flags) {
  ENTER();
  assert(flags == CU_STREAM_NON_BLOCKING);
  *stream = calloc(1, sizeof **stream);
  held++;
  return CUDA_SUCCESS;
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void *from, size_t size, CUstream stream) {
  ENTER();
  assert(!stream->size && size <= sizeof stream->staged);
  stream->to = ON_HOST(to);
  memcpy(stream->staged, from, stream->size = size);
  return CUDA_SUCCESS;
}

CUresult cuMemcpyDtoHAsync(void *to, CUdeviceptr from, size_t size, CUstream stream) {
  ENTER();
  assert(!stream->size && size <= sizeof stream->staged);
  stream->to = to;
  memcpy(stream->staged, ON_HOST(from), stream->size = size);
  return CUDA_SUCCESS;
}

CUresult cuStreamSynchronize(CUstream stream) {
  ENTER();
  memcpy(stream->to, stream->staged, stream->size);
  stream->size = 0;
  return CUDA_SUCCESS;
}

CUresult cuStreamDestroy(CUstream stream) {
  free(stream);
  held--;
  ENTER();
  return CUDA_SUCCESS;
}

CUresult cuMemcpyDtoH(void *to, CUdeviceptr from, size_t size) {
  ENTER();
  wait_for_kernel();
  assert(size == sizeof check_tally);
  memcpy(to, ON_HOST(from), size);
  return CUDA_SUCCESS;
}

static struct grid launched;

static void *run_kernel(void *of) {
  CUmodule module = of;
  memcpy(&__llvm_rpc_client, module->client, sizeof __llvm_rpc_client);
  memcpy(&check_tally, module->tally, sizeof check_tally);
  // The buffer is where the device sees it, and has no counter: LLVM's client would miscount.
  assert(block_at(__llvm_rpc_client.doorbell, nullptr)->on_host);
  assert(!__llvm_rpc_client.doorbell->counter);
  while (has_quirk("hang"))
    usleep(1000);
  if (!has_quirk("crash"))
    waves_run(&launched);
  memcpy(module->tally, &check_tally, sizeof check_tally);
  is_running = false;
  return nullptr;
}

CUresult cuLaunchKernel(CUfunction function, unsigned blocks, unsigned rows, unsigned layers,
                        unsigned threads, unsigned thread_rows, unsigned thread_layers,
                        unsigned shared_bytes, CUstream stream, void **arguments, void **extra) {
  ENTER();
  assert(rows * layers * thread_rows * thread_layers == 1 && !shared_bytes && !stream && !extra);
  assert(blocks && threads && threads <= 1024 && threads % WARP == 0);
  wait_for_kernel();
  launched = (struct grid){
      function->kernel,
      *(uint32_t *)arguments[0],
      .width = WARP,
      .resident_waves = function->module->context->multiprocessors * WARPS_EACH,
      .blocks = blocks - (blocks > 1 && has_quirk("lose a block")),
      .threads_per_block = threads,
  };
  is_running = true;
  pthread_t thread;
  pthread_create(&thread, nullptr, run_kernel, function->module);
  pthread_detach(thread);
  return CUDA_SUCCESS;
}

CUresult cuStreamQuery(CUstream stream) {
  assert(!stream);
  if (is_running)
    return CUDA_ERROR_NOT_READY;
  ENTER();
  return has_quirk("crash") ? CUDA_ERROR_ILLEGAL_ADDRESS : CUDA_SUCCESS;
}
