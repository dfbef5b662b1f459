// Rings and streams, between threads and between processes.
#include "check.h"

#include <poll.h>
#include <signal.h>
#include <sys/syscall.h>
#include <sys/un.h>

enum { ECHO, FLOOD, ADD, TOTAL, REFUSE, STOP, MIRROR, UNKNOWN };
enum { MAX_MESSAGE = 1 << 20 };

typedef struct {
  jitport_ring_server *server;
  uint64_t total, last_client;
  jitport_status farewell;
} state;

static void copy_in(void *source, void *room, size_t len) { memcpy(room, source, len); }

static bool reads_in_place(void *context, uint32_t opcode) { return context && opcode == MIRROR; }

static bool handle(void *context, jitport_ring_request *request, uint64_t client, uint32_t opcode,
                   const void *bytes, size_t len) {
  state *s = context;
  s->last_client = client;
  if (opcode == ECHO) OK(jitport_ring_request_reply(request, bytes, len));
  if (opcode == MIRROR) OK(jitport_ring_request_reply_in_place(request, len, copy_in, (void *)bytes));
  static const char zeros[MAX_MESSAGE];
  if (opcode == FLOOD) OK(jitport_ring_request_reply(request, zeros, sizeof zeros));
  if (opcode == ADD) s->total += *(const uint8_t *)bytes;
  if (opcode == TOTAL) OK(jitport_ring_request_reply(request, &s->total, 8));
  if (opcode == REFUSE) OK(jitport_ring_request_fail(request, 1234));
  if (opcode == STOP) {
    FAILS(INVALID, "bytes is null", jitport_ring_request_reply(request, NULL, 1));
    FAILS(BUSY, "being run", jitport_ring_server_run(s->server));
    FAILS(BUSY, "being run", jitport_ring_server_free(s->server));
    OK(jitport_ring_server_stop(s->server));
  }
  return opcode < UNKNOWN;
}

static void detached(void *context, uint64_t client, jitport_status why) {
  state *s = context;
  CHECK(client == s->last_client);
  s->farewell = why;
}

static void start(state *s) {
  *s = (state){0};
  OK(jitport_ring_server_new(SIZED(jitport_ring_server_options, .context = s, .handler = handle,
                                   .detached = detached, .ring_len = 4096,
                                   .max_message = MAX_MESSAGE, .loan_len = MAX_MESSAGE / 2,
                                   .reads_in_place = reads_in_place),
                             &s->server));
}

static jitport_ring_client *client_on(int socket) {
  jitport_ring_client *client;
  OK(jitport_ring_client_new(socket, &client));
  CHECK(close(socket) == 0);
  return client;
}

static jitport_status ask(jitport_ring_client *client, uint32_t opcode, jitport_ring_reply *reply) {
  return jitport_ring_client_call(client, opcode, NULL, 0, JITPORT_FOREVER, reply);
}

static void make_every_kind_of_call(jitport_ring_client *client) {
  static char sent[MAX_MESSAGE + 1];
  jitport_ring_reply reply;
  for (size_t at = 0; at < sizeof sent; at++) sent[at] = at % 251;
  for (size_t len = 0; len <= MAX_MESSAGE; len += len ? len : 1) {
    OK(jitport_ring_client_call(client, ECHO, sent, len, JITPORT_FOREVER, &reply));
    CHECK(reply.len == len && !memcmp(reply.bytes, sent, len));
    OK(jitport_ring_client_call_in_place(client, MIRROR, len, copy_in, sent, JITPORT_FOREVER, &reply));
    CHECK(reply.len == len && !memcmp(reply.bytes, sent, len));
  }
  uint32_t ticket;
  OK(jitport_ring_client_post_in_place(client, ADD, 5000, copy_in, sent, JITPORT_FOREVER));
  OK(jitport_ring_client_request_in_place(client, MIRROR, 5000, copy_in, sent + 1, JITPORT_FOREVER,
                                          &ticket));
  OK(jitport_ring_client_receive_in_place(client, JITPORT_FOREVER, &reply));
  CHECK(reply.ticket == ticket && reply.len == 5000 && !memcmp(reply.bytes, sent + 1, 5000));
  FAILS(OVER_LIMIT, "", jitport_ring_client_post(client, ECHO, sent, sizeof sent, JITPORT_FOREVER));
  FAILS(UNHANDLED, "", ask(client, UNKNOWN, &reply));
  FAILS(FAILED, "1234", ask(client, REFUSE, &reply));
  CHECK(reply.code == 1234 && !reply.bytes);

  for (int count = 0; count < 1000; count++)
    OK(jitport_ring_client_post(client, ADD, "\3", 1, JITPORT_FOREVER));
  OK(ask(client, TOTAL, &reply));
  CHECK(reply.len == 8 && !memcmp(reply.bytes, &(uint64_t){3000}, 8));

  uint32_t tickets[200];
  for (int index = 0; index < 200; index++)
    OK(jitport_ring_client_request(client, ECHO, &index, 4, JITPORT_FOREVER, &tickets[index]));
  for (int index = 0; index < 200; index++) {
    OK(jitport_ring_client_receive(client, JITPORT_FOREVER, &reply));
    CHECK(reply.ticket == tickets[index] && !memcmp(reply.bytes, &index, 4));
  }
  FAILS(INVALID, "", jitport_ring_client_receive(client, JITPORT_FOREVER, &reply));
}

// Another reply arrives while the message waits for room, and must not take its place.
static void send_a_reply_on(jitport_ring_client *client) {
  static char sent[20000];
  jitport_ring_reply reply;
  uint32_t ticket;
  memset(sent, 7, sizeof sent);
  OK(jitport_ring_client_request(client, ECHO, sent, sizeof sent, JITPORT_FOREVER, &ticket));
  OK(jitport_ring_client_request(client, FLOOD, NULL, 0, JITPORT_FOREVER, &ticket));
  OK(jitport_ring_client_receive(client, JITPORT_FOREVER, &reply));
  OK(jitport_ring_client_call(client, ECHO, reply.bytes, reply.len, JITPORT_FOREVER, &reply));
  CHECK(reply.len == sizeof sent && !memcmp(reply.bytes, sent, sizeof sent));
  OK(jitport_ring_client_receive(client, JITPORT_FOREVER, &reply));
  CHECK(reply.ticket == ticket && reply.len == MAX_MESSAGE);
}

static void a_server_runs_until_its_handler_stops_it(void) {
  int ends[2];
  CHECK(socketpair(AF_UNIX, SOCK_STREAM, 0, ends) == 0);
  pid_t child = fork();
  if (child == 0) {
    jitport_ring_client *client = client_on(ends[1]);
    send_a_reply_on(client);
    make_every_kind_of_call(client);
    OK(jitport_ring_client_post(client, STOP, NULL, 0, JITPORT_FOREVER));
    OK(jitport_ring_client_free(client));
    exit(0);
  }
  state s;
  start(&s);
  OK(jitport_ring_server_attach(s.server, ends[0]));
  close(ends[0]), close(ends[1]);
  OK(jitport_ring_server_run(s.server));
  await_success(child);
  FAILS(CLOSED, "stopped", jitport_ring_server_poll(s.server, &(uint64_t){0}));
  OK(jitport_ring_server_free(s.server));
}

static void an_event_loop_sees_a_client_come_and_die(void) {
  struct sockaddr_un address = {AF_UNIX, "rings.socket"};
  int listener = socket(AF_UNIX, SOCK_STREAM, 0);
  CHECK(bind(listener, (void *)&address, sizeof address) == 0 && listen(listener, 1) == 0);
  pid_t child = fork();
  if (child == 0) {
    int own = socket(AF_UNIX, SOCK_STREAM, 0);
    CHECK(connect(own, (void *)&address, sizeof address) == 0);
    make_every_kind_of_call(client_on(own));
    _exit(0);
  }
  state s;
  start(&s);
  struct pollfd watched = {.events = POLLIN};
  OK(jitport_ring_server_listen(s.server, listener));
  OK(jitport_ring_server_descriptor(s.server, &watched.fd));
  CHECK(close(listener) == 0);
  for (uint64_t timeout_ns = 0; !s.farewell;) {
    ppoll(&watched, 1, &(struct timespec){timeout_ns / 1000000000, timeout_ns % 1000000000}, NULL);
    OK(jitport_ring_server_poll(s.server, &timeout_ns));
  }
  await_success(child);
  CHECK(s.farewell == JITPORT_ERROR_PEER && s.total == 3000);
  OK(jitport_ring_server_free(s.server));
}

static void a_client_outlives_a_server_that_never_answers(void) {
  int ends[2];
  state s;
  jitport_ring_reply reply;
  start(&s);
  CHECK(socketpair(AF_UNIX, SOCK_STREAM, 0, ends) == 0);
  FAILS(REFUSED, "socket (-1)", jitport_ring_server_attach(s.server, -1));
  CHECK(jitport_last_error()->os_error == EBADF);
  OK(jitport_ring_server_attach(s.server, ends[0]));
  jitport_ring_client *client = client_on(ends[1]);
  FAILS(TIMED_OUT, "", jitport_ring_client_call(client, ECHO, "", 1, 1000, &reply));
  OK(jitport_ring_server_free(s.server));
  FAILS(CLOSED, "", ask(client, ECHO, &reply));
  OK(jitport_ring_client_free(client));
  close(ends[0]);

  jitport_ring_server_options *odd =
      SIZED(jitport_ring_server_options, .handler = handle, .ring_len = 1000);
  FAILS(INVALID, "power of two", jitport_ring_server_new(odd, &s.server));
}

static void a_server_that_is_full_or_has_stopped_says_so_to_both(void) {
  int ends[3][2];
  jitport_ring_server *server;
  jitport_ring_client *client;
  for (int pair = 0; pair < 3; pair++) CHECK(socketpair(AF_UNIX, SOCK_STREAM, 0, ends[pair]) == 0);
  OK(jitport_ring_server_new(
      SIZED(jitport_ring_server_options, .handler = handle, .max_clients = 1), &server));
  OK(jitport_ring_server_attach(server, ends[0][0]));
  FAILS(OVER_LIMIT, "limit of clients", jitport_ring_server_attach(server, ends[1][0]));
  FAILS(OVER_LIMIT, "limit of clients", jitport_ring_client_new(ends[1][1], &client));
  OK(jitport_ring_server_stop(server) || jitport_ring_server_run(server));
  FAILS(CLOSED, "stopped", jitport_ring_server_attach(server, ends[2][0]));
  FAILS(CLOSED, "stopped", jitport_ring_client_new(ends[2][1], &client));
  OK(jitport_ring_server_free(server));
}

static void only_a_unix_socket_is_taken(void) {
  int ends[2];
  state s;
  jitport_ring_client *client;
  jitport_stream *stream;
  start(&s);
  CHECK(pipe(ends) == 0);
  FAILS(INVALID, "is not a Unix socket", jitport_ring_server_attach(s.server, ends[1]));
  FAILS(INVALID, "listener (", jitport_ring_server_listen(s.server, ends[0]));
  FAILS(INVALID, "is not a Unix socket", jitport_ring_client_new(ends[0], &client));
  FAILS(INVALID, "is not a Unix socket", jitport_stream_offer(ends[1], &stream));
  OK(jitport_ring_server_free(s.server));
}

static void *stop(void *server) {
  OK(jitport_ring_server_stop(server));
  return NULL;
}

static void a_server_is_freed_while_another_thread_stops_it(void) {
  for (int round = 0; round < 100; round++) {
    state s;
    pthread_t stopper;
    start(&s);
    pthread_create(&stopper, NULL, stop, s.server);
    OK(jitport_ring_server_run(s.server));
    OK(jitport_ring_server_free(s.server));
    pthread_join(stopper, NULL);
  }
}

static void a_handshake_that_fails_says_how(void) {
  int ends[2];
  jitport_ring_client *client;
  jitport_stream *stream;
  struct timeval brief = {.tv_usec = 1};
  CHECK(socketpair(AF_UNIX, SOCK_STREAM, 0, ends) == 0);
  CHECK(setsockopt(ends[0], SOL_SOCKET, SO_RCVTIMEO, &brief, sizeof brief) == 0);
  FAILS(TIMED_OUT, "timed out", jitport_ring_client_new(ends[0], &client));
  FAILS(TIMED_OUT, "timed out", jitport_stream_accept(ends[0], &stream));
  close(ends[1]);
  FAILS(PEER, "closed the socket", jitport_stream_accept(ends[0], &stream));
  FAILS(CLOSED, "", jitport_stream_offer(ends[0], &stream));
  CHECK(jitport_last_error()->os_error == EPIPE);
  close(ends[0]);
}

static void a_stream_is_read_to_its_end(void) {
  int ends[2];
  jitport_stream *near, *far;
  char text[16];
  size_t len;
  CHECK(socketpair(AF_UNIX, SOCK_STREAM, 0, ends) == 0);
  OK(jitport_stream_offer(ends[0], &near));
  OK(jitport_stream_accept(ends[1], &far));
  close(ends[0]), close(ends[1]);

  OK(jitport_stream_write(near, "unheard", 7));
  OK(jitport_stream_interrupt(far));
  OK(jitport_stream_read(far, text, sizeof text, &len));
  CHECK(len == 0);
  OK(jitport_stream_write(far, "last words", 10));
  OK(jitport_stream_free(far));
  FAILS(INVALID, "no room", jitport_stream_read(near, text, 0, &len));
  OK(jitport_stream_read(near, text, sizeof text, &len));
  CHECK(len == 10 && !memcmp(text, "last words", 10));
  OK(jitport_stream_read(near, text, sizeof text, &len));
  CHECK(len == 0);
  FAILS(CLOSED, "", jitport_stream_write(near, "more", 4));
  OK(jitport_stream_free(near));
}

static jitport_ring_client *client_of(state *s) {
  int ends[2];
  CHECK(socketpair(AF_UNIX, SOCK_STREAM, 0, ends) == 0);
  OK(jitport_ring_server_attach(s->server, ends[0]));
  CHECK(close(ends[0]) == 0);
  return client_on(ends[1]);
}

static void a_server_that_is_freed_handles_what_was_posted(void) {
  state s;
  start(&s);
  jitport_ring_client *client = client_of(&s);
  for (int count = 0; count < 50; count++) OK(jitport_ring_client_post(client, ADD, "\3", 1, 0));
  OK(jitport_ring_client_post(client, STOP, NULL, 0, 0));
  OK(jitport_ring_server_free(s.server));
  CHECK(s.total == 150 && s.farewell == JITPORT_ERROR_CLOSED);
  OK(jitport_ring_client_free(client));
}

static void *run(void *server) {
  OK(jitport_ring_server_run(server));
  return NULL;
}

static void a_child_can_only_free_what_it_inherits(pid_t (*split)(void), bool is_running) {
  state s;
  pthread_t thread;
  jitport_ring_reply reply;
  start(&s);
  jitport_ring_client *client = client_of(&s);
  OK(jitport_ring_client_post(client, ADD, "\3", 1, 0));
  if (is_running) {
    pthread_create(&thread, NULL, run, s.server);
    OK(ask(client, ECHO, &reply));
  }
  pid_t child = split();
  if (child == 0) {
    OK(jitport_ring_client_free(client));
    FAILS(REFUSED, "forked", jitport_ring_server_run(s.server));
    FAILS(REFUSED, "forked", jitport_ring_server_stop(s.server));
    OK(jitport_ring_server_free(s.server));
    _exit(s.farewell);
  }
  await_success(child);
  if (!is_running) pthread_create(&thread, NULL, run, s.server);
  OK(ask(client, TOTAL, &reply));
  CHECK(!memcmp(reply.bytes, &(uint64_t){3}, 8));
  OK(jitport_ring_server_stop(s.server));
  pthread_join(thread, NULL);
  OK(jitport_ring_client_free(client) || jitport_ring_server_free(s.server));
}

static pid_t fork_without_handlers(void) { return syscall(SYS_clone, SIGCHLD, 0, 0, 0, 0); }

static void closed_descriptors_are_named(void) {
  state s;
  jitport_ring_reply reply;
  start(&s);
  jitport_ring_client *client = client_of(&s);
  OK(jitport_ring_client_post(client, ADD, "\3", 1, 0));
  closefrom(3);
  FAILS(REFUSED, "has closed a descriptor", jitport_ring_server_run(s.server));
  FAILS(REFUSED, "has closed a descriptor", ask(client, ECHO, &reply));
  CHECK(s.total == 3);
  OK(jitport_ring_client_free(client) || jitport_ring_server_free(s.server));
}

int main(void) {
  a_server_runs_until_its_handler_stops_it();
  an_event_loop_sees_a_client_come_and_die();
  a_client_outlives_a_server_that_never_answers();
  a_server_that_is_full_or_has_stopped_says_so_to_both();
  only_a_unix_socket_is_taken();
  a_server_is_freed_while_another_thread_stops_it();
  a_handshake_that_fails_says_how();
  a_stream_is_read_to_its_end();
  a_server_that_is_freed_handles_what_was_posted();
  a_child_can_only_free_what_it_inherits(fork, false);
  a_child_can_only_free_what_it_inherits(fork, true);
  a_child_can_only_free_what_it_inherits(fork_without_handlers, false);
  closed_descriptors_are_named();
}
