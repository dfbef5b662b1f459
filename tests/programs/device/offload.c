// A stand-in for LLVM's liboffload, or with -DOPENMP for libomptarget, and a callback such as their
// users write.
#include "waves.h"

enum { OFFLOADS_OWN = 0x6f000000 };

typedef uint32_t (*callback)(void *port, uint32_t width);

static _Atomic callback registered;
static atomic_bool halt;
static process server;
static uint32_t wave_width;
static unsigned left_to_offload;

static void add_callback(callback function) {
  CHECK(!registered || registered == function);
  registered = function;
}

#ifdef OPENMP
void __tgt_register_rpc_callback(callback function) { add_callback(function); }
#else
enum { GPU = 2, HOST = 4 };

// The kernels run on the last GPU. The host has no server.
static struct device {
  uint32_t type;
  const char *platform;
} devices[] = {{GPU, "amdgpu"}, {HOST, "host"}, {GPU, "cuda"}};

const void *olIterateDevices(bool (*visit)(struct device *, void *), void *data) {
  if (getenv("BEFORE_OL_INIT")) return "uninitialized";
  for (int at = 0; at < 3 && visit(&devices[at], data);) at++;
  return NULL;
}

const void *olGetDeviceInfo(struct device *device, int property, size_t size, void *value) {
  CHECK(property < 2 && size == (property ? sizeof device->platform : sizeof device->type));
  memcpy(value, property ? (void *)&device->platform : &device->type, size);
  return NULL;
}

const void *olPlatformRegisterRPCCallback(const char *platform, callback function) {
  CHECK(platform != devices[1].platform);
  if (platform == devices[2].platform) add_callback(function);
  return NULL;
}
#endif

// Offers each request to the callback, and answers the rest as increments.
static void *serve(void *unused) {
  for (port p;;) {
    bool is_last_look = halt;
    if (!server_try_open(&server, wave_width, &p)) {
      if (is_last_look) return unused;
      sched_yield();
      continue;
    }
    port before = p;
    uint32_t status = registered ? registered(&p, wave_width) : UNHANDLED;
    if (status == UNHANDLED) {
      CHECK(p.out == before.out && p.owns && !p.received);
      left_to_offload++;
      serve_increment(&p);
    } else {
      CHECK(status == SUCCESS && p.out == peek(&server.outbox[p.index]));
    }
    server_close(&p);
  }
}

// Has four waves make `calls` calls each, and then one make an increment and a call of liboffload's
// own. Returns how many of them the callback did not take.
unsigned launch(uint32_t ports, uint32_t width, uint32_t calls) {
  size_t size = (buffer_size(ports, width) + 63) / 64 * 64;
  char *buffer = memset(aligned_alloc(64, size), 0, size);
  process client = process_at(CLIENT, buffer, ports);
  server = process_at(SERVER, buffer, ports);
  wave_width = width, left_to_offload = 0, spins_before_yield = 64;
  halt = false;
  pthread_t thread;
  CHECK(pthread_create(&thread, NULL, serve, NULL) == 0);

  wave w = {&client, width, .seed = 1, .calls = calls};
  run_waves(w);
  call_increment(&w, 1);
  port p = client_open(&client, width, 0, OFFLOADS_OWN, 1);
  send_word(&p, 1, 7), expect_word(&p, 1, 8), client_close(&p);

  halt = true;
  pthread_join(thread, NULL);
  free(buffer);
  return left_to_offload;
}

// Serves increments and streams.
uint32_t users_callback(void *opaque, uint32_t width) {
  port *p = opaque;
  header request = *header_of(p);
  spins_before_yield = 64;
  CHECK(width == p->width);
  if (request.opcode == INCREMENT) return serve_increment(p), SUCCESS;
  if (request.opcode != STREAM) return UNHANDLED;
  string texts[64];
  recv_n(SERVER, p, request.mask, texts);
  send_n(SERVER, p, request.mask, texts);
  FOR_LANES(lane, request.mask) free(texts[lane].bytes);
  return SUCCESS;
}
