// Linked into a native program, to have `jitport report-crash` say where it crashed.
//
// The program may have replaced malloc, or crashed inside it, so nothing here allocates. Reports
// leave out the functions whose names start with jitport_.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <link.h>
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>
#include <unwind.h>

#if defined(__x86_64__)
#define PC(context) (context)->uc_mcontext.gregs[REG_RIP]
#define SP(context) (context)->uc_mcontext.gregs[REG_RSP]
#else
#define PC(context) (context)->uc_mcontext.pc
#define SP(context) (context)->uc_mcontext.sp
#endif

enum { MAX_FRAMES = 48, GUARD = 64 << 10, SMALL_STACK = 64 << 10, MAIN_STACK = 8 << 20 };

static pid_t reported_process;
static struct stat first_stderr;
static _Atomic pid_t crashed_thread;
static sigjmp_buf stack_is_corrupt;
static uintptr_t frames[MAX_FRAMES];
static volatile int depth;

static _Unwind_Reason_Code jitport_note_frame(struct _Unwind_Context *frame, void *has_passed) {
  uintptr_t pc = _Unwind_GetIP(frame);
  if (*(int *)has_passed && pc) frames[depth++] = pc;
  *(int *)has_passed |= pc == frames[0]; // The frames before it are this handler's.
  return depth < MAX_FRAMES ? _URC_NO_REASON : _URC_END_OF_STACK;
}

static char *jitport_text(const char *prefix, uintptr_t number) {
  static char texts[2 * MAX_FRAMES + 3][40];
  static int used;
  snprintf(texts[used], sizeof *texts, "%s%lu", prefix, (unsigned long)number);
  return texts[used++];
}

// An address, and the file that is loaded there. The program's own path is empty.
struct Place {
  uintptr_t address, bias;
  char *path;
};

// dladdr would wait for a thread that is in dlopen, which may be waiting for the one that crashed.
static int jitport_find_file(struct dl_phdr_info *file, size_t len, void *pointer) {
  struct Place *place = pointer;
  for (int index = 0; index < file->dlpi_phnum; index++) {
    const ElfW(Phdr) *segment = &file->dlpi_phdr[index];
    uintptr_t offset = place->address - file->dlpi_addr - segment->p_vaddr;
    if (segment->p_type == PT_LOAD && offset < segment->p_memsz) {
      place->bias = file->dlpi_addr, place->path = (char *)file->dlpi_name;
      return 1;
    }
  }
  return 0;
}

static void jitport_report(char *kind, uintptr_t number, char *address) {
  if (ftrylockfile(stdout) == 0) fflush(stdout);
  // The program may have put a file of its own in that place.
  struct stat now;
  if (fstat(2, &now) || now.st_dev != first_stderr.st_dev || now.st_ino != first_stderr.st_ino) return;

  static char *words[6 + 3 * MAX_FRAMES + 1] = {JITPORT, "report-crash", SYMBOLIZER};
  char **next = words + 3, *program = jitport_text("/proc/self/fd/", open("/proc/self/exe", 0));
  *next++ = kind, *next++ = jitport_text("", number), *next++ = address;
  for (int index = 0; index < depth; index++) {
    struct Place place = {.address = frames[index]};
    dl_iterate_phdr(jitport_find_file, &place);
    *next++ = jitport_text("", place.address);
    *next++ = jitport_text("", place.bias);
    *next++ = !place.path ? "" : *place.path ? place.path : program;
  }
  // Unlike fork, this runs no handlers.
  pid_t reporter = vfork();
  if (reporter == 0) execve(JITPORT, words, (char *[]){NULL}), _exit(1);
  if (reporter > 0) waitpid(reporter, NULL, 0);
}

// Either the access is just below the stack pointer, or a large frame has moved that off the stack.
static int jitport_is_overflow(uintptr_t address, uintptr_t stack) {
  if (address + GUARD < stack || address > stack + (1 << 30)) return 0;
  return address < stack || (access((char *)stack, F_OK) && errno == EFAULT);
}

static void jitport_on_signal(int number, siginfo_t *info, void *context) {
  pid_t first = 0;
  if (getpid() == reported_process && info && context) {
    if (!atomic_compare_exchange_strong(&crashed_thread, &first, gettid())) {
      if (first == gettid()) siglongjmp(stack_is_corrupt, 1);
      sleep(10); // The process is to die of the first thread's signal.
    } else {
      // The watchdog sends this. The lowest bit of the value tells which limit the rest is.
      uintptr_t value = (uintptr_t)info->si_value.sival_ptr, address = (uintptr_t)info->si_addr;
      int is_limit = number == SIGSYS && info->si_code == SI_QUEUE;
      int is_fault = info->si_code > 0 && info->si_code < SI_KERNEL;
      frames[depth++] = PC((ucontext_t *)context);
      if (!sigsetjmp(stack_is_corrupt, 0)) _Unwind_Backtrace(jitport_note_frame, &(int){0});
      if (sigsetjmp(stack_is_corrupt, 0)) {
        // The report itself has faulted, and is given up.
      } else if (is_limit) {
        jitport_report(value & 1 ? "memory" : "timeout", value >> 1, "none");
      } else {
        int is_overflow = is_fault && number == SIGSEGV &&
                          jitport_is_overflow(address, SP((ucontext_t *)context));
        jitport_report(is_overflow ? "overflow" : "signal", number,
                       is_fault ? jitport_text("", address) : "none");
      }
      if (is_limit) _exit(value & 1 ? 125 : 124);
    }
  }
  signal(number, SIG_DFL);
  raise(number);
}

// A thread that is out of stack can take a signal only on another one. The program's own handlers
// may run there too, so it is as long as a usual stack, unless address space is limited.
static stack_t jitport_new_stack(void) {
  struct rlimit space, data;
  getrlimit(RLIMIT_AS, &space), getrlimit(RLIMIT_DATA, &data);
  int is_limited = space.rlim_cur != RLIM_INFINITY || data.rlim_cur != RLIM_INFINITY;
  size_t len = is_limited ? SMALL_STACK : MAIN_STACK;
  char *guard = mmap(NULL, GUARD + len, PROT_NONE, MAP_PRIVATE | MAP_ANON | MAP_NORESERVE, -1, 0);
  if (guard == MAP_FAILED) return (stack_t){0};
  if (mprotect(guard + GUARD, len, PROT_READ | PROT_WRITE) == 0)
    return (stack_t){.ss_sp = guard + GUARD, .ss_size = len};
  munmap(guard, GUARD + len);
  return (stack_t){0};
}

static void jitport_free_stack(stack_t stack) {
  munmap((char *)stack.ss_sp - GUARD, GUARD + stack.ss_size);
}

static void jitport_leave_stack(stack_t *stack) {
  if (sigaltstack(&(stack_t){.ss_flags = SS_DISABLE}, NULL) == 0) jitport_free_stack(*stack);
}

// What a new thread needs to know, at the top of its signal stack.
struct Launch {
  stack_t stack;
  void *(*start)(void *), *argument;
};

static void *jitport_begin_thread(void *pointer) {
  struct Launch launch = *(struct Launch *)pointer;
  __attribute__((cleanup(jitport_leave_stack))) stack_t stack = launch.stack;
  sigaltstack(&stack, NULL);
  return launch.start(launch.argument);
}

static int (*next_pthread_create)(pthread_t *, const pthread_attr_t *, void *(*)(void *), void *);

// The program exports this, so the threads of its libraries start here too.
__attribute__((weak)) int pthread_create(pthread_t *thread, const pthread_attr_t *attributes,
                                         void *(*start)(void *), void *argument) {
  stack_t stack = jitport_new_stack();
  if (!stack.ss_sp) return next_pthread_create(thread, attributes, start, argument);
  struct Launch *launch = (struct Launch *)((char *)stack.ss_sp + stack.ss_size) - 1;
  *launch = (struct Launch){stack, start, argument};
  int error = next_pthread_create(thread, attributes, jitport_begin_thread, launch);
  if (error) jitport_free_stack(stack);
  return error;
}

static void jitport_install(void) {
  static const int fatal[] = {SIGSEGV, SIGBUS, SIGILL, SIGFPE, SIGTRAP, SIGABRT, SIGSYS};
  next_pthread_create = dlsym(RTLD_NEXT, "pthread_create");
  reported_process = getpid();
  fstat(2, &first_stderr);
  stack_t stack = jitport_new_stack();
  sigaltstack(&stack, NULL);

  // Faults stay unblocked, since unwinding a corrupt stack may cause another.
  struct sigaction ours = {.sa_flags = SA_SIGINFO | SA_ONSTACK | SA_NODEFER}, inherited;
  ours.sa_sigaction = jitport_on_signal;
  sigfillset(&ours.sa_mask);
  for (size_t index = 0; index < sizeof fatal / sizeof *fatal; index++)
    sigdelset(&ours.sa_mask, fatal[index]);
  for (size_t index = 0; index < sizeof fatal / sizeof *fatal; index++)
    if (sigaction(fatal[index], NULL, &inherited) == 0 && inherited.sa_handler == SIG_DFL)
      sigaction(fatal[index], &ours, NULL);
  errno = 0;
}

// This runs before the constructors of the program and of its libraries.
__attribute__((used, section(".preinit_array"))) static void (*install)(void) = jitport_install;
