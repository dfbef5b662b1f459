// jitport, the run-time half of a JIT compiler.
//
// - A function returns a status: 0 for success. jitport_last_error() tells why one failed. Outputs
//   come last and overlap no input. A failure leaves them null or zero, unless it says otherwise.
// - A null pointer is an error, except for options that need no field set, for an empty array, and
//   to a _free function.
// - A struct that starts with `size` may grow; the others never change. Zero it and set that to its
//   sizeof, in each item of an array too. A field that is zero takes its default. The struct is
//   copied; its `context` must last as long as the handle. A library refuses a field that it is too
//   old to know, unless that is zero.
// - Any number of threads may share a handle that a function takes as const. Other handles are for
//   one call at a time. A handle is freed only after the other calls with it have returned.
// - A descriptor is duplicated. The caller still closes its own.
// - A callback that returns int returns 0, or an error code of its own. It may be called on any
//   thread, and must not throw or longjmp. A thread must not exit or be cancelled inside a call.
// - A panic becomes JITPORT_ERROR_INTERNAL. In the static library it prints no backtrace.
// - Ring handles and streams give JITPORT_ERROR_REFUSED in a forked child, and once the program has
//   closed their descriptors. They may still be freed.
// - ThreadSanitizer is told that a message on a ring or a stream orders its sender before its
//   receiver.
//
// With the library that was built without std, define JITPORT_FREESTANDING.

#ifndef JITPORT_H
#define JITPORT_H

// Made by cbindgen from the crate jitport-ffi. Change that, not this.

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifndef JITPORT_FREESTANDING
#define JITPORT_HOSTED
#endif

// The major version of this header. It is also the number in the shared library's soname.
#define JITPORT_VERSION_MAJOR 0

// The minor version.
#define JITPORT_VERSION_MINOR 2

// The patch version.
#define JITPORT_VERSION_PATCH 0

// All three in one number, for `#if`: 1.2.3 is 10203.
#define JITPORT_VERSION (((JITPORT_VERSION_MAJOR * 10000) + (JITPORT_VERSION_MINOR * 100)) + JITPORT_VERSION_PATCH)

// Pages can be read.
#define JITPORT_ACCESS_READ 1

// Pages can be written.
#define JITPORT_ACCESS_WRITE 2

// Pages can be run.
#define JITPORT_ACCESS_EXECUTE 4

// The segment is freed once the finalize actions have run.
#define JITPORT_SEGMENT_FINALIZE_ONLY 8

// The segment's bytes have been written in the slab already, so it has no `content`.
#define JITPORT_SEGMENT_IN_PLACE 16

// A timeout that never ends. A timeout of zero does not wait at all.
#define JITPORT_FOREVER 18446744073709551615ull

#if defined(JITPORT_HOSTED)
// Leaves out the handler for the device's `printf`, files, `malloc` and `exit`.
#define JITPORT_DEVICE_NO_LIBC 1
#endif

#if defined(JITPORT_HOSTED)
// Leaves out the handler that prints the sanitizers' reports.
#define JITPORT_DEVICE_NO_SANITIZERS 2
#endif

#if defined(JITPORT_HOSTED)
// Starts a thread even in a process that has liboffload, for images that were loaded without it.
#define JITPORT_DEVICE_NO_LIBOFFLOAD 4
#endif

#if defined(JITPORT_HOSTED)
// The most lanes in a wave. An array of one entry for each lane is indexed by the lane's number,
// and only the entries of active lanes are used.
#define JITPORT_MAX_LANES 64
#endif

// Code or constants that are filled, sealed once, and released whole. Growth copies nothing. Code
// never moves, and constants move only when they outgrow their reservation.
typedef struct jitport_buffer jitport_buffer;

#if defined(JITPORT_HOSTED)
// Serves GPU code that calls the host through LLVM's libc or sanitizers, from a thread of its own.
// In a process that has LLVM's liboffload, it gives its handlers to that instead.
//
// It reaches a device through the callbacks of a `jitport_image`, which include no signal to sleep
// on.
typedef struct jitport_device_server jitport_device_server;
#endif

// A block of a heap that has its final address and is being written.
typedef struct jitport_draft jitport_draft;

#if defined(JITPORT_HOSTED)
// A wave's call. The wave and the handler take turns to own a packet for each lane, and each of
// the handler's operations must match one of the wave's. It lives until the handler returns.
typedef struct jitport_exchange jitport_exchange;
#endif

// Holds and runs the code that one controller links, with every service that LLVM's expect. It is
// not a sandbox: the controller can do whatever this process can.
//
// It has no crash reports, time limit or memory limit. A write to a controller that has gone
// raises no `SIGPIPE`.
typedef struct jitport_executor jitport_executor;

// A heap for code and its data: dense, within branch reach, never writable and executable at one
// address, and safe across `fork`.
typedef struct jitport_heap jitport_heap;

// One port of a ring server. Give each thread that calls its own.
//
// The server handles messages in the order in which they were sent. A send that fails is never
// handled, and one that succeeds is handled once.
typedef struct jitport_ring_client jitport_ring_client;

// A message that is being handled. It lives until the handler returns.
typedef struct jitport_ring_request jitport_ring_request;

// Serves calls over shared memory from many clients, on one thread. Neither side trusts the other.
typedef struct jitport_ring_server jitport_ring_server;

// Memory for a linker that lays it out itself: it reserves a slab, links against its addresses,
// and initializes a region of segments inside it.
typedef struct jitport_slab_map jitport_slab_map;

#if defined(JITPORT_HOSTED)
// Stops one call of `jitport_catch`, from any thread.
typedef struct jitport_stopper jitport_stopper;
#endif

#if defined(JITPORT_HOSTED)
// A pair of rings that is used like a connected socket, with no system call while both sides are
// awake. One thread may read while another writes.
typedef struct jitport_stream jitport_stream;
#endif

// `JITPORT_OK`, or one of the `JITPORT_ERROR_` codes. Later versions may add more.
typedef int32_t jitport_status;

// Why a call failed.
typedef struct jitport_error {
  // What the call returned.
  jitport_status status;
  // The `errno`, or the code of the driver or callback that refused, unchanged. Otherwise 0.
  int32_t os_error;
  // UTF-8 that ends with a NUL. A message that was cut ends with `...`.
  char message[1016];
} jitport_error;

// How a heap writes code: one of the `JITPORT_STRATEGY_` values, which are best first.
typedef uint32_t jitport_strategy;

// How to make a heap.
typedef struct jitport_heap_options {
  // `sizeof(jitport_heap_options)`.
  size_t size;
  // The only strategy to try. The default is the best that the host allows.
  jitport_strategy strategy;
  // The most address space to take, which is cut to 2 GiB. The default is 1 GiB, or on a 32-bit
  // host 64 MiB.
  size_t range_len;
  // The most bytes to commit. There is no default.
  size_t budget;
  // How far a branch can go, each way. The default is 2 GiB; AArch64's direct branch goes 128
  // MiB.
  size_t reach;
  // An address that every block must be within reach of, such as a function of the program.
  const void *near_to;
} jitport_heap_options;

// What a heap is and holds. The figures are exact while no other thread changes it.
typedef struct jitport_heap_info {
  // `sizeof(jitport_heap_info)`, which the caller sets.
  size_t size;
  // How it writes code.
  jitport_strategy strategy;
  // The start of the range that every block lies in.
  const void *range;
  // The length of that range.
  size_t range_len;
  // How much of it is committed.
  size_t committed;
  // The sum of the lengths of all drafts and blocks.
  size_t live;
  // The number of drafts and blocks.
  size_t blocks;
} jitport_heap_info;

// What memory is for: one of the `JITPORT_SECTION_` values.
typedef uint32_t jitport_section;

#if defined(JITPORT_HOSTED)
// A set of the `JITPORT_TOOL_` values.
typedef uint32_t jitport_tools;
#endif

#if defined(JITPORT_HOSTED)
// How to make a call. The callbacks run in a signal handler, so they must be async-signal-safe.
typedef struct jitport_catch_options {
  // `sizeof(jitport_catch_options)`.
  size_t size;
  // Ends the call after this long. There is no default. A loop that spends its time in host
  // functions may run on for hours unless you also set `may_redirect`.
  uint64_t timeout_ns;
  // Lets another thread end the call. A stopper serves one call.
  const struct jitport_stopper *stopper;
  // The first argument of the callbacks.
  void *context;
  // Whether a fault of the heap's instruction at `pc` is expected. If not, it goes to the signal
  // handler that was there before. By default all are.
  bool (*may_trap)(void *context, const void *pc);
  // Whether a stop that finds the thread in a host function may replace its return address, so
  // that the call ends as the function returns. It must not if the function relies on that address
  // or throws. By default none is replaced, and a stop waits to find the thread in the heap's code.
  bool (*may_redirect)(void *context, const void *return_address);
} jitport_catch_options;
#endif

#if defined(JITPORT_HOSTED)
// What ended a call: one of the `JITPORT_TRAP_` values.
typedef uint32_t jitport_trap_kind;
#endif

#if defined(JITPORT_HOSTED)
// Why a call did not return, and where it was.
typedef struct jitport_trap {
  // `sizeof(jitport_trap)`, which the caller sets.
  size_t size;
  // What ended it.
  jitport_trap_kind kind;
  // The signal of a fault. Otherwise 0.
  int32_t signal;
  // The instruction that faulted, or that would have run next. Null if the call never started.
  // For a call to an address that has no code, it is the last byte of that call.
  const void *pc;
  // The address that a load or store could not reach, if the CPU gave one.
  const void *address;
  // How many of `callers` are set.
  size_t caller_count;
  // The return addresses in the heap's code, innermost first. They are right only if that code
  // keeps frame pointers.
  const void *callers[64];
} jitport_trap;
#endif

// How to make a buffer.
typedef struct jitport_buffer_options {
  // `sizeof(jitport_buffer_options)`.
  size_t size;
  // The address space to take. The default is 1 GiB: less where that is short, and 16 MiB on a
  // 32-bit host.
  size_t reservation;
} jitport_buffer_options;

// Bytes or an out-of-band error, laid out as LLVM's and orc-rt's wrapper function buffer.
//
// With a `len` of zero, `data` is null for no bytes, or else an allocated error message. Up to
// `sizeof data` bytes lie in `data` itself, and more are allocated. On Linux that is by `malloc`.
typedef struct jitport_result {
  // The bytes, or where they are.
  char *data;
  // How many there are.
  size_t len;
} jitport_result;

// How to make a slab map.
typedef struct jitport_slab_map_options {
  // `sizeof(jitport_slab_map_options)`.
  size_t size;
  // Slabs of up to an eighth of this share one range, and so stay within branch reach of each
  // other. The default is 1.5 GiB, or on a 32-bit host 128 MiB. With 1, none do.
  size_t range_len;
} jitport_slab_map_options;

// A part of a slab with one access and one lifetime.
typedef struct jitport_segment {
  // `sizeof(jitport_segment)`.
  size_t size;
  // `JITPORT_ACCESS_` and `JITPORT_SEGMENT_` bits.
  uint32_t flags;
  // Where it starts: on a page boundary.
  void *address;
  // Its length.
  size_t len;
  // What it starts with. The rest is zero.
  const void *content;
  // The length of that.
  size_t content_len;
} jitport_segment;

// LLVM's wrapper function. It borrows its arguments, and its caller owns the result.
typedef struct jitport_result (*jitport_wrapper)(const char *args, size_t len);

// A call of a wrapper function. It fails if the result is an out-of-band error, or LLVM's `Error`
// with a message. No lock is held while it runs, so it may use the map, but not free it.
typedef struct jitport_action {
  // Null for no call.
  jitport_wrapper function;
  // Its arguments, which the map copies if it needs them later.
  const void *args;
  // The length of those.
  size_t args_len;
} jitport_action;

// Something to do once a region is in place, and how to undo it.
typedef struct jitport_action_pair {
  // `sizeof(jitport_action_pair)`.
  size_t size;
  // Runs once the segments have their contents and access.
  struct jitport_action finalize;
  // Runs before the segments go, unless `finalize` failed.
  struct jitport_action dealloc;
} jitport_action_pair;

// How one of orc-rt's wrapper functions answers. This takes over `result`.
//
// Those functions take over `args`, which are in LLVM's SPS and start with the address of a
// `jitport_slab_map`. They answer once, before they return. Arguments that cannot be decoded get
// an out-of-band error.
//
// They match orc-rt as of late 2025. Do not give them to an orc-rt from 27 July 2026 or later: it
// passes the arguments in another order, and they would jump to a wild address.
//
// That orc-rt calls its `orc_rt_ci_sps_*` functions with `(session, args, answer, call)`, a form
// that is still changing and that jitport does not offer. Unlike orc-rt's, these functions reserve
// any length, refuse segments that overlap or lie outside their slab, and report an action that
// returns an `Error`.
typedef void (*jitport_orc_rt_return)(void *runtime, void *call, struct jitport_result result);

// How to make an executor.
typedef struct jitport_executor_options {
  // `sizeof(jitport_executor_options)`.
  size_t size;
  // The first argument of every callback.
  void *context;
  // Hears of failed calls, whose text released LLVMs cannot receive. On Linux the default writes
  // to standard error.
  void (*log)(void *context, const char *message);
  // The most bytes in a frame. The default is 1 GiB.
  size_t max_frame;
  // The most calls that may be running or nested at once. The default is 10,000.
  size_t max_calls;
  // How long running calls are awaited after the connection ends. The default is 2 s.
  uint64_t grace_ns;
  // Freestanding only, and required there: the target triple to announce.
  const char *triple;
  // Freestanding only: the address of a symbol that JIT'd code names, or null. `name` has no
  // NUL.
  const void *(*resolve)(void *context, const char *name, size_t len);
} jitport_executor_options;

// A byte stream to the controller.
typedef struct jitport_channel {
  // `sizeof(jitport_channel)`.
  size_t size;
  // The first argument of every callback.
  void *context;
  // Waits for at least one byte, and stores how many it read. Zero is the end of the stream.
  int (*read)(void *context, void *buffer, size_t capacity, size_t *len);
  // Writes all of the bytes. On Linux one thread may write while another reads.
  int (*write)(void *context, const void *bytes, size_t len);
  // Makes a `read` that waits, now or later, return. From then on a `write` that no one reads
  // must fail too, or serving never ends. It is required on Linux only.
  void (*interrupt)(void *context);
} jitport_channel;

// How to make a ring server.
typedef struct jitport_ring_server_options {
  // `sizeof(jitport_ring_server_options)`.
  size_t size;
  // The first argument of every callback.
  void *context;
  // Required. Deals with a message, whose bytes are by default out of the client's reach, and returns
  // whether it knew the opcode. A request that it does not answer gets an empty reply.
  bool (*handler)(void *context,
                  struct jitport_ring_request *request,
                  uint64_t client,
                  uint32_t opcode,
                  const void *bytes,
                  size_t len);
  // Hears that a client has gone, after its last message. `why` is `JITPORT_ERROR_CLOSED` if all
  // went well.
  void (*detached)(void *context, uint64_t client, jitport_status why);
  // The bytes in each of a client's two rings: a power of two from 128 to 1 GiB. The default is
  // 512 KiB, or when freestanding, the most that fits.
  size_t ring_len;
  // The most bytes in a message or a reply, below 4 GiB. The default is 64 MiB.
  size_t max_message;
  // The most clients at one time. On Linux the default is 4,096.
  size_t max_clients;
  // A client's room, in each direction, for messages that are written in place: a multiple of 64
  // bytes up to 512 MiB. The default is 4 MiB. When freestanding there is none, and they are copied.
  size_t loan_len;
  // Says whether the handler reads messages with this opcode in place. Their bytes are then not
  // copied, so a client that breaks the protocol can change them while they are being read.
  bool (*reads_in_place)(void *context, uint32_t opcode);
} jitport_ring_server_options;

// Writes all `len` bytes of a message to `room`, which may be shared with the peer. It must not use
// the client or the request that it is writing for, nor that client's last reply.
typedef void (*jitport_ring_fill)(void *context, void *room, size_t len);

// A server's answer.
typedef struct jitport_ring_reply {
  // The handler's bytes, which stay valid until the client is next used. That use may send them.
  const void *bytes;
  // How many there are.
  size_t len;
  // From `jitport_ring_client_receive`: the request that this answers, or refuses.
  uint32_t ticket;
  // With `JITPORT_ERROR_FAILED`: the handler's code.
  uint32_t code;
} jitport_ring_reply;

#if defined(JITPORT_HOSTED)
// How to make a device server.
typedef struct jitport_device_server_options {
  // `sizeof(jitport_device_server_options)`.
  size_t size;
  // The first argument of every callback.
  void *context;
  // Is asked first. It carries out the server's half of the exchange and returns true, or leaves
  // it alone. `lanes` has a bit for each active lane. While it waits, no other port is served.
  bool (*handler)(void *context,
                  struct jitport_exchange *exchange,
                  size_t image,
                  uint32_t opcode,
                  uint64_t lanes);
  // Hears that a wave has called `exit` or `abort`. The default ends this process in that way.
  void (*exited)(void *context, size_t image, bool aborted, int status);
  // Hears of unknown opcodes and other trouble. The default writes to standard error.
  void (*log)(void *context, const char *message);
  // `JITPORT_DEVICE_` bits.
  uint32_t flags;
  // The most ports for one image. By default there is one for each resident wave.
  uint32_t max_ports;
  // The most bytes that one lane may send at once, below 4 GiB. The default is 64 MiB.
  size_t max_stream;
  // The most bytes that all open exchanges hold together, beyond 16 KiB each. The default is 1
  // GiB.
  size_t max_buffered;
  // The directory beneath which the device may use files. By default it may use none.
  const char *directory;
  // How long to wait for a wave in the middle of an exchange. The default is 10 s.
  uint64_t patience_ns;
} jitport_device_server_options;
#endif

#if defined(JITPORT_HOSTED)
// Code that is loaded on a device, and the driver's calls for it. Every `address` is as the device
// sees it. The first four callbacks are required, and all are used until the image is detached.
// None may call the server: such a call fails with `JITPORT_ERROR_BUSY`.
typedef struct jitport_image {
  // `sizeof(jitport_image)`.
  size_t size;
  // The first argument of every callback.
  void *context;
  // The lanes in a wave: 1, 32 or 64.
  uint32_t width;
  // The most waves that can run at one time.
  uint32_t resident_waves;
  // Finds a global variable. If there is none, it succeeds and leaves both outputs zero.
  int (*find)(void *context, const char *name, uint64_t *address, size_t *len);
  // Copies bytes into such a variable.
  int (*write)(void *context, uint64_t address, const void *bytes, size_t len);
  // Allocates memory, aligned to 64, that host and device can both use while a kernel runs.
  int (*allocate_shared)(void *context, size_t len, void **host, uint64_t *address);
  // Frees such memory.
  void (*free_shared)(void *context, void *host, size_t len);
  // Allocates memory, aligned to 2 MiB, for the device's `malloc`. It must not wait for kernels.
  int (*allocate)(void *context, uint64_t len, uint64_t *address);
  // Frees such memory. It must not wait for kernels.
  int (*deallocate)(void *context, uint64_t address);
  // Null if the devices of this process share one address space, as GPUs do. Otherwise any
  // pointer that names this device's, so that its images are told apart from another's.
  const void *address_space;
  // Copies bytes out of a variable. With it, an image that another library's server has is
  // refused, and detaching clears the image's client with `write`.
  int (*read)(void *context, uint64_t address, void *bytes, size_t len);
} jitport_image;
#endif

#if defined(JITPORT_HOSTED)
// What one lane sends or receives in a turn.
typedef struct jitport_packet {
  // Its 64 bytes.
  uint64_t words[8];
} jitport_packet;
#endif

#if defined(JITPORT_HOSTED)
// A byte string of one lane.
typedef struct jitport_bytes {
  // Where it starts.
  const void *bytes;
  // Its length.
  size_t len;
} jitport_bytes;
#endif

#if !defined(JITPORT_HOSTED)
// What the freestanding library needs of its host. The first five callbacks are required.
//
// Spans are whole pages inside one reservation, unless it says otherwise. A callback that fails
// for want of memory returns 12. None may call into the library, whose locks spin.
typedef struct jitport_platform {
  // `sizeof(jitport_platform)`.
  size_t size;
  // The first argument of every callback.
  void *context;
  // A power of two, at least 256.
  size_t page_size;
  // Sets address space aside, on a page boundary and never at zero.
  int (*reserve)(void *context, size_t len, void **start);
  // Makes pages readable, writable, not executable, and zero, whatever they were.
  int (*commit)(void *context, void *start, size_t len);
  // Gives committed pages the `JITPORT_ACCESS_` bits, and keeps their contents.
  int (*protect)(void *context, void *start, size_t len, uint32_t access);
  // Takes back the memory of pages, or of views, and leaves them reserved.
  int (*discard)(void *context, void *start, size_t len);
  // Ends a whole reservation, with whatever is in it.
  int (*release)(void *context, void *start, size_t len);
  // Makes instruction fetches see what was stored in any span of bytes. Only x86 can do without.
  void (*sync_instruction_cache)(void *context, void *start, size_t len);
  // Makes every core drop the instructions that it has fetched ahead. One core can do without.
  int (*sync_cores)(void *context);
  // Maps the same zeroed memory at `view` with `access`, and writable at `alias`. With it a heap
  // packs its blocks; without, each block of code or constants takes whole pages.
  int (*map_views)(void *context, void *view, void *alias, size_t len, uint32_t access);
  // Where the calling thread's last error is kept. One thread can do without.
  struct jitport_error *(*thread_error)(void *context);
  // Nanoseconds since any fixed moment. Rings need it.
  uint64_t (*now)(void *context);
  // Sleeps until a `wake`, or for at most `timeout_ns`. It may return early. Without it, rings
  // spin.
  void (*wait)(void *context, uint64_t timeout_ns);
  // Ends every `wait`, and the next one of any core that is not waiting yet, as `sev` does.
  void (*wake)(void *context);
  // Hears of a fault in jitport, and does not return. Without it the thread spins for ever.
  void (*panic)(void *context, const char *message);
  // Not zero if `reserve` takes memory and not only addresses, as on a board. A slab map then
  // reserves nothing ahead of need. Give heaps and buffers a size that suits such a host.
  size_t reserving_takes_memory;
} jitport_platform;
#endif

// Success.
#define JITPORT_OK 0

// An argument is null or makes no sense.
#define JITPORT_ERROR_INVALID 1

// The host has no more memory, address space or mappings.
#define JITPORT_ERROR_NO_MEMORY 2

// The operating system, a driver or a callback refused for another reason.
#define JITPORT_ERROR_REFUSED 3

// No room is left within branch reach.
#define JITPORT_ERROR_OUT_OF_REACH 4

// A budget or another limit would be passed.
#define JITPORT_ERROR_OVER_LIMIT 5

// Nothing live has this address or name.
#define JITPORT_ERROR_NOT_LIVE 6

// The buffer is sealed, or the draft is published.
#define JITPORT_ERROR_SEALED 7

// Something else is using it.
#define JITPORT_ERROR_BUSY 8

// An action or a handler ran, and failed.
#define JITPORT_ERROR_FAILED 9

// No handler knows the opcode.
#define JITPORT_ERROR_UNHANDLED 10

// The time ran out.
#define JITPORT_ERROR_TIMED_OUT 11

// It has been closed, stopped or detached in good order.
#define JITPORT_ERROR_CLOSED 12

// The peer died, or broke the protocol.
#define JITPORT_ERROR_PEER 13

// A fault in jitport. The handle that was used is fit only to be freed.
#define JITPORT_ERROR_INTERNAL 14

// Compiled code faulted, or was stopped.
#define JITPORT_ERROR_TRAPPED 15

// Two views of the same memory. Only a thread inside the heap can use the writable one.
#define JITPORT_STRATEGY_GUARDED_VIEWS 1

// Two views of the same memory. Any thread that finds the writable one can use it.
#define JITPORT_STRATEGY_TWO_VIEWS 2

// One view, which a thread can either write or run.
#define JITPORT_STRATEGY_SWITCHED_PAGES 3

// Each block has pages of its own, which are writable until it is published.
#define JITPORT_STRATEGY_FLIPPED_PAGES 4

// Machine code.
#define JITPORT_SECTION_CODE 0

// Constants.
#define JITPORT_SECTION_READ_ONLY 1

// Data that changes.
#define JITPORT_SECTION_WRITABLE 2

// Machine code on whole pages of its own, which are written at the address that they run at under
// every strategy. They cannot be run while they are open, or part of a draft.
#define JITPORT_SECTION_CODE_IN_PLACE 3

// Constants on such pages.
#define JITPORT_SECTION_READ_ONLY_IN_PLACE 4

#if defined(JITPORT_HOSTED)
// Exceptions and backtraces pass the function, with libgcc and with LLVM's libunwind.
#define JITPORT_TOOL_UNWINDER 1
#endif

#if defined(JITPORT_HOSTED)
// gdb has its name and its unwind table.
#define JITPORT_TOOL_GDB 2
#endif

#if defined(JITPORT_HOSTED)
// It gets a line in `/tmp/perf-PID.map`, which stays.
#define JITPORT_TOOL_PERF_MAP 4
#endif

#if defined(JITPORT_HOSTED)
// Its name and code go to a file for `perf inject --jit`.
#define JITPORT_TOOL_JITDUMP 8
#endif

#if defined(JITPORT_HOSTED)
// An instruction faulted.
#define JITPORT_TRAP_FAULT 1
#endif

#if defined(JITPORT_HOSTED)
// The heap's code ran out of stack.
#define JITPORT_TRAP_STACK_OVERFLOW 2
#endif

#if defined(JITPORT_HOSTED)
// A stopper stopped it, or a call that it is nested in.
#define JITPORT_TRAP_STOPPED 3
#endif

#if defined(JITPORT_HOSTED)
// Its time ran out, or that of a call that it is nested in.
#define JITPORT_TRAP_TIMED_OUT 4
#endif

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// The calling thread's last failure. Success leaves it as it is. The pointer is never null.
const struct jitport_error *jitport_last_error(void);

// Makes an empty heap. Its range shrinks to what the host's limits allow.
jitport_status jitport_heap_new(const struct jitport_heap_options *options,
                                struct jitport_heap **heap);

// Copies code that needs no relocating into a new block, aligned to 64. Any thread that learns
// `*entry` from this one can run it. That is its first byte: to call Thumb code, set bit 0.
jitport_status jitport_heap_publish(const struct jitport_heap *heap,
                                    const void *bytes,
                                    size_t len,
                                    const void **entry);

// Frees the published block that starts at `entry`, which no thread may be using. Any other
// address is `JITPORT_ERROR_NOT_LIVE`.
jitport_status jitport_heap_release(const struct jitport_heap *heap, const void *entry);

// Gives back the empty chunks that the heap keeps for its next blocks.
jitport_status jitport_heap_trim(const struct jitport_heap *heap);

// Fills `*info`. A failure leaves it as it was.
jitport_status jitport_heap_describe(const struct jitport_heap *heap,
                                     struct jitport_heap_info *info);

// Frees the heap and every block. While it has a draft that is neither published nor freed, this
// does nothing and returns `JITPORT_ERROR_BUSY`.
jitport_status jitport_heap_free(struct jitport_heap *heap);

// Starts a block of `len` bytes at `*address`, which is aligned to 64 and to `align`: zero or a
// power of two. Data starts as zeros, and code as zeros or traps.
jitport_status jitport_draft_new(const struct jitport_heap *heap,
                                 jitport_section section,
                                 size_t len,
                                 size_t align,
                                 struct jitport_draft **draft,
                                 const void **address);

// Copies bytes to `offset`: all of them, or none. They must not lie in the draft itself.
jitport_status jitport_draft_write(struct jitport_draft *draft,
                                   size_t offset,
                                   const void *bytes,
                                   size_t len);

// Lets this thread write all of the draft through `*writable`, which is the same each time.
// Shrinking, publishing or freeing the draft ends the write.
jitport_status jitport_draft_begin_write(struct jitport_draft *draft, void **writable);

// Ends the open write, if there is one.
jitport_status jitport_draft_end_write(struct jitport_draft *draft);

// Keeps the first `len` bytes, and gives the rest back to the heap.
jitport_status jitport_draft_shrink(struct jitport_draft *draft, size_t len);

// Makes the block fit to be used until `jitport_heap_release`. A failure frees the block. Either
// way the draft takes no more writes, and is still to be freed.
jitport_status jitport_draft_publish(struct jitport_draft *draft);

// Frees the draft, and its block unless that was published.
jitport_status jitport_draft_free(struct jitport_draft *draft);

// Makes a live block of `len` bytes with nothing written, for `jitport_heap_release` to free.
// `*address` is aligned to 64 and to `align`: zero or a power of two.
//
// A block of 1 MiB or more takes only addresses. Its memory is committed 64 KiB at a time as
// `jitport_heap_begin_write` or `jitport_heap_patch` reaches it, and must not be used before. Both
// sizes are smaller in a heap whose range is under 16 MiB.
jitport_status jitport_heap_reserve(const struct jitport_heap *heap,
                                    jitport_section section,
                                    size_t len,
                                    size_t align,
                                    const void **address);

// Lets this thread write `len` bytes of a live block from `at` on, through `*writable`, until
// `jitport_heap_end_write` or until the block is released. `writable` may be null. `len` is cut at
// the block's end. `at` is any address in the block: one that it runs at, or is written at.
//
// Pages that flip or are in place cannot be run while they are open.
jitport_status jitport_heap_begin_write(const struct jitport_heap *heap,
                                        const void *at,
                                        size_t len,
                                        void **writable);

// Ends all of this thread's writes to the block that holds `at`, which is an address of either
// kind. If this thread has none, it ends those of the others, and succeeds if there are none.
// An address just past an open block is `JITPORT_ERROR_NOT_LIVE`, even if another starts there,
// unless this thread has that open too or it is `JITPORT_SECTION_WRITABLE`.
//
// Any thread that learns of the new code from this one can run it. One that has run those bytes
// before needs `jitport_heap_sync_cores` first.
jitport_status jitport_heap_end_write(const struct jitport_heap *heap, const void *at);

// What to add to an address in `JITPORT_SECTION_CODE` or `JITPORT_SECTION_READ_ONLY` to get the
// one that it is written at. It never changes. It is zero unless the strategy has two views, and
// for a null `heap`. The other sections are written at their own addresses.
ptrdiff_t jitport_heap_write_offset(const struct jitport_heap *heap);

// Copies `len` bytes to `at`. If that is in no live block, this is `JITPORT_ERROR_NOT_LIVE`. The
// bytes must fit the block, and must not overlap their destination.
//
// Bytes that lie within one aligned machine word are stored at once, so a thread that runs them
// sees all the old or all the new. No other thread may be running a longer patch, or any part of
// pages that flip or are in place. This thread sees the change at once, and all do after
// `jitport_heap_sync_cores`.
jitport_status jitport_heap_patch(const struct jitport_heap *heap,
                                  const void *at,
                                  const void *bytes,
                                  size_t len);

// Makes every thread of the process run code as it was last patched or written.
jitport_status jitport_heap_sync_cores(const struct jitport_heap *heap);

// Finds the live block that holds `address`, or returns `JITPORT_ERROR_NOT_LIVE`. A draft is not
// live yet. `start` and `len` may be null.
//
// A signal handler may call this, even one that interrupts the heap. So a failure does not change
// `jitport_last_error`.
jitport_status jitport_heap_find(const struct jitport_heap *heap,
                                 const void *address,
                                 const void **start,
                                 size_t *len);

// Gives a heap with the default options that the whole process shares. The first call makes it,
// and `jitport_heap_free` refuses it.
jitport_status jitport_heap_shared(const struct jitport_heap **heap);

#if defined(JITPORT_HOSTED)
// Makes a function known to `tools` until its block is released. It is the `len` bytes at `code`,
// anywhere in a published block; zero means the rest of the block. `name` may be null.
// `jitport_catch` puts the name in its messages, even if `tools` is zero.
//
// `unwind_table` is empty, or an `.eh_frame` section with absolute addresses that truly describes
// the function. It is checked and copied.
jitport_status jitport_heap_register(const struct jitport_heap *heap,
                                     jitport_tools tools,
                                     const void *code,
                                     size_t len,
                                     const char *name,
                                     const void *unwind_table,
                                     size_t unwind_table_len);
#endif

#if defined(JITPORT_HOSTED)
// Like `__register_frame`, for every unwinder. `eh_frame` is a section as a linker has laid it out,
// with its closing zero word, in a published block. It describes code in the same heap.
//
// It is not copied. Releasing its block undoes this, so release that before the code.
jitport_status jitport_heap_register_frames(const struct jitport_heap *heap, const void *eh_frame);
#endif

#if defined(JITPORT_HOSTED)
// Calls `body(argument)`. If the heap's code faults or is stopped meanwhile, this returns
// `JITPORT_ERROR_TRAPPED` and fills `*trap`, which is otherwise left as it was and may be null.
//
// Every frame from that code up to and including `body` is then skipped, as by `longjmp`. Calls
// nest. The first one installs signal handlers, which pass on the signals that are not theirs.
jitport_status jitport_catch(const struct jitport_heap *heap,
                             const struct jitport_catch_options *options,
                             void (*body)(void *argument),
                             void *argument,
                             struct jitport_trap *trap);
#endif

#if defined(JITPORT_HOSTED)
// Makes a stopper, for the options of one call.
jitport_status jitport_stopper_new(struct jitport_stopper **stopper);
#endif

#if defined(JITPORT_HOSTED)
// Asks for the call to end, and does not wait. A call that has yet to start will not, and one that
// has ended is left alone. This is safe in a signal handler.
jitport_status jitport_stopper_stop(const struct jitport_stopper *stopper);
#endif

#if defined(JITPORT_HOSTED)
// Frees a stopper.
jitport_status jitport_stopper_free(struct jitport_stopper *stopper);
#endif

#if defined(JITPORT_HOSTED)
// Whether a stopper or a timeout is waiting to end a call on this thread. A host function that
// waits can ask this, and return early.
bool jitport_should_stop(void);
#endif

#if defined(JITPORT_HOSTED)
// For a signal handler with `SA_SIGINFO` that has replaced jitport's, and does not pass signals on
// to it. Give this the handler's arguments, and return at once if the result is true.
bool jitport_handle_signal(int signal, void *info, void *context);
#endif

// Makes an empty buffer for `JITPORT_SECTION_CODE` or `JITPORT_SECTION_READ_ONLY`.
jitport_status jitport_buffer_new(jitport_section section,
                                  const struct jitport_buffer_options *options,
                                  struct jitport_buffer **buffer);

// Adds bytes at the end: all of them, or none. They may be a part of the buffer itself.
jitport_status jitport_buffer_append(struct jitport_buffer *buffer, const void *bytes, size_t len);

// Adds `len` zero bytes at the end, to be filled in place at `*room`. That stays valid until the
// buffer moves or is sealed.
jitport_status jitport_buffer_extend(struct jitport_buffer *buffer, size_t len, void **room);

// Gives back the unused pages and forbids writing. Code becomes fit to run on every core. A
// failure releases the bytes, and the buffer is still to be freed.
jitport_status jitport_buffer_seal(struct jitport_buffer *buffer);

// Where the buffer's bytes are, or will be, and how many it has.
jitport_status jitport_buffer_bytes(const struct jitport_buffer *buffer,
                                    const void **bytes,
                                    size_t *len);

// Frees the buffer and its bytes.
jitport_status jitport_buffer_free(struct jitport_buffer *buffer);

// Makes a result that holds a copy of the bytes.
jitport_status jitport_result_new(const void *bytes, size_t len, struct jitport_result *result);

// Makes an out-of-band error that holds a copy of `message`.
jitport_status jitport_result_new_error(const char *message, struct jitport_result *result);

// Frees what `*result` has allocated, and leaves it empty.
jitport_status jitport_result_free(struct jitport_result *result);

// Makes an empty slab map.
jitport_status jitport_slab_map_new(const struct jitport_slab_map_options *options,
                                    struct jitport_slab_map **map);

// Reserves a slab of at least `len` bytes: writable, zero, and taking memory as it is touched.
jitport_status jitport_slab_map_reserve(const struct jitport_slab_map *map,
                                        size_t len,
                                        void **base);

// Makes a region of segments in one slab, and runs the finalize actions in order. `*key` is the
// lowest segment that is neither empty nor finalize-only. After a failure the earlier actions have
// been undone, and the pages are free again.
jitport_status jitport_slab_map_initialize(const struct jitport_slab_map *map,
                                           const struct jitport_segment *segments,
                                           size_t segment_count,
                                           const struct jitport_action_pair *actions,
                                           size_t action_count,
                                           void **key);

// Ends the regions with these keys, last to first: their dealloc actions run in reverse, and their
// pages are as reserved. All are tried, and the message tells of every failure.
jitport_status jitport_slab_map_deinitialize(const struct jitport_slab_map *map,
                                             void *const *keys,
                                             size_t count);

// Ends the regions of these slabs and frees them, last to first. All are tried, and the message
// tells of every failure.
jitport_status jitport_slab_map_release(const struct jitport_slab_map *map,
                                        void *const *bases,
                                        size_t count);

// Keeps everything as it is until the map is freed. Every later request is `JITPORT_ERROR_CLOSED`.
jitport_status jitport_slab_map_detach(const struct jitport_slab_map *map);

// Runs every dealloc action, newest region first, and then frees the slabs and the map, even if an
// action has failed.
jitport_status jitport_slab_map_free(struct jitport_slab_map *map);

// From a map and a `uint64_t` length to an `Expected` address. For orc-rt of late 2025 only.
void orc_rt_SimpleNativeMemoryMap_reserve_sps_wrapper(void *runtime,
                                                      void *call,
                                                      jitport_orc_rt_return answer,
                                                      struct jitport_result args);

// From a map, segments and action pairs to an `Expected` key. For orc-rt of late 2025 only.
void orc_rt_SimpleNativeMemoryMap_initialize_sps_wrapper(void *runtime,
                                                         void *call,
                                                         jitport_orc_rt_return answer,
                                                         struct jitport_result args);

// From a map and keys to an `Error`. For orc-rt of late 2025 only.
void orc_rt_SimpleNativeMemoryMap_deinitializeMultiple_sps_wrapper(void *runtime,
                                                                   void *call,
                                                                   jitport_orc_rt_return answer,
                                                                   struct jitport_result args);

// From a map and the bases of slabs to an `Error`. For orc-rt of late 2025 only.
void orc_rt_SimpleNativeMemoryMap_releaseMultiple_sps_wrapper(void *runtime,
                                                              void *call,
                                                              jitport_orc_rt_return answer,
                                                              struct jitport_result args);

// Makes an executor that has yet to serve.
jitport_status jitport_executor_new(const struct jitport_executor_options *options,
                                    struct jitport_executor **executor);

// Publishes `address` to the controller as a bootstrap symbol, unless the name is taken. If it is
// a `jitport_wrapper`, the controller can call it.
jitport_status jitport_executor_add_symbol(struct jitport_executor *executor,
                                           const char *name,
                                           const void *address);

// Serves one controller until the connection ends, and then frees what it has loaded. An executor
// serves once: unless an argument was refused, another try is `JITPORT_ERROR_CLOSED`.
//
// On Linux its calls run on other threads. If some outlast the grace, the result is
// `JITPORT_ERROR_BUSY`: their memory stays until they return, and they may still `log`. The
// channel is never used after this returns.
jitport_status jitport_executor_serve(struct jitport_executor *executor,
                                      const struct jitport_channel *channel);

// Frees the executor.
jitport_status jitport_executor_free(struct jitport_executor *executor);

#if defined(JITPORT_HOSTED)
// Like `jitport_executor_serve`, over two pipes or twice the same socket, as in LLVM's
// `filedescs=`.
jitport_status jitport_executor_serve_descriptors(struct jitport_executor *executor,
                                                  int input,
                                                  int output);
#endif

#if defined(JITPORT_HOSTED)
// Like `jitport_executor_serve`, over a stream that it offers on a Unix socket.
jitport_status jitport_executor_serve_stream(struct jitport_executor *executor, int socket);
#endif

// Makes a server without clients.
jitport_status jitport_ring_server_new(const struct jitport_ring_server_options *options,
                                       struct jitport_ring_server **server);

// Serves until `jitport_ring_server_stop`, and sleeps while idle. If the server is being run or
// polled already, the result is `JITPORT_ERROR_BUSY`. It is `JITPORT_ERROR_REFUSED` in a forked
// child, and if the server has stopped because the program closed one of its descriptors.
jitport_status jitport_ring_server_run(const struct jitport_ring_server *server);

// Does what can be done without waiting. Call it again within `*timeout_ns`, or when the server's
// descriptor is readable. Once the server has stopped, the result is `JITPORT_ERROR_CLOSED`, or
// the failure that `jitport_ring_server_run` would give.
jitport_status jitport_ring_server_poll(const struct jitport_ring_server *server,
                                        uint64_t *timeout_ns);

// Asks the server to turn its clients away, after handling every message that was sent with
// success. Any thread may call this, and so may the handler, but not a signal's. Once the server
// has stopped it may be freed, even if this has yet to return.
jitport_status jitport_ring_server_stop(const struct jitport_ring_server *server);

// Stops the server, which calls the handler for every message that was sent with success, and
// frees it. While it is being run, this does nothing and returns `JITPORT_ERROR_BUSY`. In a forked
// child it calls nothing, and leaves the parent's server alone.
jitport_status jitport_ring_server_free(struct jitport_ring_server *server);

// Answers with bytes, without waiting. Only the first answer counts, and a post takes none.
jitport_status jitport_ring_request_reply(struct jitport_ring_request *request,
                                          const void *bytes,
                                          size_t len);

// Like `jitport_ring_request_reply`, for `len` bytes that `fill` writes in place. If no answer is
// owed, or `len` is over the limit, `fill` is not called.
jitport_status jitport_ring_request_reply_in_place(struct jitport_ring_request *request,
                                                   size_t len,
                                                   jitport_ring_fill fill,
                                                   void *context);

// Answers with `JITPORT_ERROR_FAILED` and a code of the handler's own.
jitport_status jitport_ring_request_fail(struct jitport_ring_request *request, uint32_t code);

// Sends a request and waits for its reply. If the time runs out after the request was sent, it is
// still handled, and the reply is dropped.
jitport_status jitport_ring_client_call(struct jitport_ring_client *client,
                                        uint32_t opcode,
                                        const void *bytes,
                                        size_t len,
                                        uint64_t timeout_ns,
                                        struct jitport_ring_reply *reply);

// Sends a message that gets no reply.
jitport_status jitport_ring_client_post(struct jitport_ring_client *client,
                                        uint32_t opcode,
                                        const void *bytes,
                                        size_t len,
                                        uint64_t timeout_ns);

// Sends a request, whose reply `jitport_ring_client_receive` will give. Any number may be in
// flight.
jitport_status jitport_ring_client_request(struct jitport_ring_client *client,
                                           uint32_t opcode,
                                           const void *bytes,
                                           size_t len,
                                           uint64_t timeout_ns,
                                           uint32_t *ticket);

// Takes the next reply, in the order in which the server answered.
jitport_status jitport_ring_client_receive(struct jitport_ring_client *client,
                                           uint64_t timeout_ns,
                                           struct jitport_ring_reply *reply);

// Like `jitport_ring_client_call`, for a message that `fill` writes in place. The reply is left where
// it lies, so a server that breaks the protocol can change it while it is being read.
jitport_status jitport_ring_client_call_in_place(struct jitport_ring_client *client,
                                                 uint32_t opcode,
                                                 size_t len,
                                                 jitport_ring_fill fill,
                                                 void *context,
                                                 uint64_t timeout_ns,
                                                 struct jitport_ring_reply *reply);

// Like `jitport_ring_client_post`, for a message that `fill` writes in place.
jitport_status jitport_ring_client_post_in_place(struct jitport_ring_client *client,
                                                 uint32_t opcode,
                                                 size_t len,
                                                 jitport_ring_fill fill,
                                                 void *context,
                                                 uint64_t timeout_ns);

// Like `jitport_ring_client_request`, for a message that `fill` writes in place.
jitport_status jitport_ring_client_request_in_place(struct jitport_ring_client *client,
                                                    uint32_t opcode,
                                                    size_t len,
                                                    jitport_ring_fill fill,
                                                    void *context,
                                                    uint64_t timeout_ns,
                                                    uint32_t *ticket);

// Like `jitport_ring_client_receive`. The reply is left where it lies, as by
// `jitport_ring_client_call_in_place`.
jitport_status jitport_ring_client_receive_in_place(struct jitport_ring_client *client,
                                                    uint64_t timeout_ns,
                                                    struct jitport_ring_reply *reply);

// Closes the port, and frees the client. What it has sent is still handled.
jitport_status jitport_ring_client_free(struct jitport_ring_client *client);

#if !defined(JITPORT_HOSTED)
// Lays out a port for one client in `memory`, which is best aligned to 64 and must outlive the
// server. It takes two rings and 256 bytes. Call it while the server is not being run. A full
// server gives `JITPORT_ERROR_OVER_LIMIT`, and one that has stopped `JITPORT_ERROR_CLOSED`.
jitport_status jitport_ring_server_attach_memory(const struct jitport_ring_server *server,
                                                 void *memory,
                                                 size_t len);
#endif

#if !defined(JITPORT_HOSTED)
// Takes the port that a server has laid out in `memory`, which must outlive the client.
jitport_status jitport_ring_client_new_in_memory(void *memory,
                                                 size_t len,
                                                 struct jitport_ring_client **client);
#endif

#if defined(JITPORT_HOSTED)
// Offers a port to whoever holds the other end of a Unix socket, without waiting. A full server
// gives both sides `JITPORT_ERROR_OVER_LIMIT`, and one that has stopped `JITPORT_ERROR_CLOSED`.
// While it is being run, only the client learns of a refusal.
jitport_status jitport_ring_server_attach(const struct jitport_ring_server *server, int socket);
#endif

#if defined(JITPORT_HOSTED)
// Attaches those of this user who connect to a listening Unix socket, which becomes non-blocking.
// Call it while the server is not being run.
jitport_status jitport_ring_server_listen(const struct jitport_ring_server *server, int listener);
#endif

#if defined(JITPORT_HOSTED)
// The server's own descriptor, which is readable when it should be polled. After a failure it is
// -1.
jitport_status jitport_ring_server_descriptor(const struct jitport_ring_server *server,
                                              int *descriptor);
#endif

#if defined(JITPORT_HOSTED)
// Takes the port that a server offers on a Unix socket. This waits for the offer, or for the
// socket's read timeout.
jitport_status jitport_ring_client_new(int socket, struct jitport_ring_client **client);
#endif

#if defined(JITPORT_HOSTED)
// Makes a stream and offers its other end on a Unix socket, without waiting.
jitport_status jitport_stream_offer(int socket, struct jitport_stream **stream);
#endif

#if defined(JITPORT_HOSTED)
// Waits for an offer on a Unix socket, or for the socket's read timeout.
jitport_status jitport_stream_accept(int socket, struct jitport_stream **stream);
#endif

#if defined(JITPORT_HOSTED)
// Waits for at least one byte. `*len` is zero once the peer has gone and all that it wrote has
// been read, and after an interrupt.
jitport_status jitport_stream_read(const struct jitport_stream *stream,
                                   void *buffer,
                                   size_t capacity,
                                   size_t *len);
#endif

#if defined(JITPORT_HOSTED)
// Writes all of the bytes with no other writer's between them, and waits while the ring is full.
// If the peer has gone, the result is `JITPORT_ERROR_CLOSED`.
jitport_status jitport_stream_write(const struct jitport_stream *stream,
                                    const void *bytes,
                                    size_t len);
#endif

#if defined(JITPORT_HOSTED)
// Ends a read that waits, and every later one. Writes go on for as long as the peer reads.
jitport_status jitport_stream_interrupt(const struct jitport_stream *stream);
#endif

#if defined(JITPORT_HOSTED)
// Closes the stream, and frees it.
jitport_status jitport_stream_free(struct jitport_stream *stream);
#endif

#if defined(JITPORT_HOSTED)
// Makes a server, and starts it. Its functions return `JITPORT_ERROR_BUSY` to the callbacks in
// `options`.
jitport_status jitport_device_server_new(const struct jitport_device_server_options *options,
                                         struct jitport_device_server **server);
#endif

#if defined(JITPORT_HOSTED)
// Gives an image ports of its own, before any of its kernels runs. `*id` names it, or is zero if
// it makes no calls or is left to liboffload.
// An image that a server already has gives `JITPORT_ERROR_BUSY`.
jitport_status jitport_device_server_attach(const struct jitport_device_server *server,
                                            const struct jitport_image *image,
                                            size_t *id);
#endif

#if defined(JITPORT_HOSTED)
// Serves what an image has sent, and frees its ports, once its kernels have ended. After
// `JITPORT_ERROR_TIMED_OUT` or a failed `write`, it is detached all the same. An `id` of zero needs
// nothing.
jitport_status jitport_device_server_detach(const struct jitport_device_server *server, size_t id);
#endif

#if defined(JITPORT_HOSTED)
// Returns once everything that any wave had begun to send has been handled. Call it after a kernel
// has ended: a wave does not wait for its last one-way message.
jitport_status jitport_device_server_flush(const struct jitport_device_server *server);
#endif

#if defined(JITPORT_HOSTED)
// Detaches every image, and frees the server, even if a detach fails.
jitport_status jitport_device_server_free(struct jitport_device_server *server);
#endif

#if defined(JITPORT_HOSTED)
// Waits for the wave's turn to end, and copies each lane's packet.
jitport_status jitport_exchange_recv(struct jitport_exchange *exchange,
                                     struct jitport_packet *packets);
#endif

#if defined(JITPORT_HOSTED)
// Sends each lane its packet.
jitport_status jitport_exchange_send(struct jitport_exchange *exchange,
                                     const struct jitport_packet *packets);
#endif

#if defined(JITPORT_HOSTED)
// Receives a byte string from each lane. They stay valid until the next such call, or until the
// handler returns. One that is too long is left empty: the result is `JITPORT_ERROR_OVER_LIMIT`,
// and the exchange goes on.
jitport_status jitport_exchange_recv_bytes(struct jitport_exchange *exchange,
                                           struct jitport_bytes *strings);
#endif

#if defined(JITPORT_HOSTED)
// Sends each lane its byte string.
jitport_status jitport_exchange_send_bytes(struct jitport_exchange *exchange,
                                           const struct jitport_bytes *strings);
#endif

#if !defined(JITPORT_HOSTED)
// Gives the freestanding library its host, once and for good. Until then every call fails.
//
// That library knows nothing of `fork`. Its heaps cannot steer `reserve` towards `near_to`, its
// executor runs on the calling thread, and its rings lie in memory that the caller provides.
jitport_status jitport_platform_set(const struct jitport_platform *platform);
#endif

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* JITPORT_H */
