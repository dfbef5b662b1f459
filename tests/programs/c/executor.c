// An executor: executor filedescs=IN,OUT [ring]. With THROUGH_CALLBACKS set, it does its own I/O.
// Without arguments, it plays the controller to itself.
#include "check.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/eventfd.h>

typedef struct {
  int input, output, interrupt;
  _Atomic int complaints;
} line;

static int read_line(void *context, void *buffer, size_t capacity, size_t *len) {
  line *l = context;
  struct pollfd both[] = {{l->input, POLLIN}, {l->interrupt, POLLIN}};
  poll(both, 2, -1);
  ssize_t count = both[1].revents ? 0 : read(l->input, buffer, capacity);
  *len = count < 0 ? 0 : count;
  return count < 0 ? errno : 0;
}

static int write_line(void *context, const void *bytes, size_t len) {
  return write(((line *)context)->output, bytes, len) == (ssize_t)len ? 0 : errno;
}

static void interrupt_line(void *context) { eventfd_write(((line *)context)->interrupt, 1); }

static void count_complaint(void *context, const char *message) {
  CHECK(strstr(message, "I would rather not"));
  ((line *)context)->complaints++;
}

static jitport_result shout(const char *args, size_t len) {
  jitport_result result;
  if (len) OK(jitport_result_new("HELLO, CONTROLLER", 17, &result));
  else OK(jitport_result_new_error("I would rather not", &result));
  return result;
}

static jitport_status serve(line *l, const char *how) {
  jitport_executor *executor;
  OK(jitport_executor_new(SIZED(jitport_executor_options, .context = l, .log = count_complaint),
                          &executor));
  OK(jitport_executor_add_symbol(executor, "shout", (void *)shout));
  FAILS(INVALID, "shout", jitport_executor_add_symbol(executor, "shout", (void *)shout));
  FAILS(INVALID, "UTF-8", jitport_executor_add_symbol(executor, "\xff", (void *)shout));
  l->interrupt = eventfd(0, 0);
  // A channel that cannot be opened does not use the executor up.
  FAILS(INVALID, "not a Unix socket", jitport_executor_serve_stream(executor, l->interrupt));
  FAILS(REFUSED, "input (-1)", jitport_executor_serve_descriptors(executor, -1, -1));
  jitport_channel *channel = SIZED(jitport_channel, .context = l, .read = read_line,
                                   .write = write_line, .interrupt = interrupt_line);
  jitport_status status = !strcmp(how, "callbacks") ? jitport_executor_serve(executor, channel)
                          : !strcmp(how, "ring") ? jitport_executor_serve_stream(executor, l->input)
                          : jitport_executor_serve_descriptors(executor, l->input, l->output);
  if (status == JITPORT_OK) FAILS(CLOSED, "has served", jitport_executor_serve(executor, channel));
  OK(jitport_executor_free(executor));
  return status;
}

static void receive(int socket, uint64_t opcode, const char *part, size_t part_len) {
  uint64_t header[4];
  static char payload[1 << 16];
  CHECK(recv(socket, header, 32, MSG_WAITALL) == 32 && header[1] == opcode);
  ssize_t len = header[0] - 32;
  CHECK(!len || recv(socket, payload, len, MSG_WAITALL) == len);
  CHECK(part_len ? !!memmem(payload, len, part, part_len) : len == 0);
}

static void *control(void *context) {
  enum { SETUP, HANGUP, RESULT, CALL };
  int socket = *(int *)context;
  struct __attribute__((packed)) {
    char name[5];
    void *address;
  } symbol = {{'s', 'h', 'o', 'u', 't'}, (void *)shout};
  receive(socket, SETUP, (char *)&symbol, sizeof symbol);
  CHECK(write(socket, (uint64_t[]){40, CALL, 0, (uintptr_t)shout, 0}, 40) == 40);
  receive(socket, RESULT, "HELLO, CONTROLLER", 17);
  CHECK(write(socket, (uint64_t[]){32, CALL, 1, (uintptr_t)shout}, 32) == 32);
  receive(socket, RESULT, NULL, 0);
  close(socket);
  return NULL;
}

static void each_ending_has_its_status(const char *how) {
  int ends[2];
  pthread_t controller;
  CHECK(socketpair(AF_UNIX, SOCK_STREAM, 0, ends) == 0);
  pthread_create(&controller, NULL, control, &ends[1]);
  line polite = {ends[0], ends[0]};
  OK(serve(&polite, how));
  pthread_join(controller, NULL);
  CHECK(polite.complaints == 1 && close(ends[0]) == 0);

  CHECK(socketpair(AF_UNIX, SOCK_STREAM, 0, ends) == 0);
  CHECK(write(ends[1], (uint64_t[]){32, 99, 0, 0}, 32) == 32);
  FAILS(PEER, "99", serve(&(line){ends[0], ends[0]}, how));

  // A write to a pipe that no one reads must not raise SIGPIPE.
  int requests[2], replies[2];
  CHECK(pipe(requests) == 0 && pipe(replies) == 0);
  close(replies[0]), close(requests[1]);
  jitport_status status = serve(&(line){requests[0], replies[1]}, how);
  CHECK(status == JITPORT_OK || jitport_last_error()->os_error == EPIPE);

  FAILS(REFUSED, "", serve(&(line){open(".", O_RDONLY), ends[0]}, how));
  CHECK(jitport_last_error()->os_error == EISDIR);
}

int main(int argc, char **argv) {
  if (argc == 1) {
    each_ending_has_its_status("descriptors");
    each_ending_has_its_status("callbacks");
    return 0;
  }
  line l = {0};
  CHECK(sscanf(argv[1], "filedescs=%d,%d", &l.input, &l.output) == 2);
  OK(serve(&l, argc > 2 ? argv[2] : getenv("THROUGH_CALLBACKS") ? "callbacks" : "descriptors"));
}
