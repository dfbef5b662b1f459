// Threads that pass their own data through rings and streams, with no other synchronisation.
// ThreadSanitizer must find no race.
#include "check.h"

enum { THREADS = 4, ROUNDS = 100, LONG = 3000 };

static jitport_ring_server *server;
static jitport_stream *near, *far;

typedef struct {
  int question, answer, posts, farewells;
} job;

static job *job_of[THREADS];

// A message starts with the address of a job.
static bool handle(void *context, jitport_ring_request *request, uint64_t client, uint32_t opcode,
                   const void *bytes, size_t len) {
  job *work = *(job *const *)bytes;
  job_of[(uint32_t)client] = work;
  if (opcode == 2) work->posts += work->question;
  else work->answer = work->question + 1;
  if (opcode == 1) OK(jitport_ring_request_reply(request, bytes, len));
  return true;
}

static void detached(void *context, uint64_t client, jitport_status why) {
  job *work = job_of[(uint32_t)client];
  CHECK(work->farewells++ == 1 && work->posts == ROUNDS);
}

static void *call_server(void *argument) {
  job *work = argument;
  int ends[2];
  uint32_t ticket;
  jitport_ring_client *client;
  jitport_ring_reply reply;
  job *message[LONG] = {work};
  CHECK(socketpair(AF_UNIX, SOCK_STREAM, 0, ends) == 0);
  OK(jitport_ring_server_attach(server, ends[0]));
  OK(jitport_ring_client_new(ends[1], &client));
  close(ends[0]), close(ends[1]);
  for (int round = 0; round < ROUNDS; round++) {
    size_t len = sizeof work + round * round;
    work->question = round;
    if (round % 3) {
      OK(jitport_ring_client_call(client, round % 2, message, len, JITPORT_FOREVER, &reply));
    } else {
      OK(jitport_ring_client_request(client, round % 2, message, len, JITPORT_FOREVER, &ticket));
      OK(jitport_ring_client_receive(client, JITPORT_FOREVER, &reply));
    }
    CHECK(work->answer == round + 1);
  }
  work->question = ROUNDS;
  OK(jitport_ring_client_post(client, 2, message, sizeof work, JITPORT_FOREVER));
  work->farewells = 1;
  OK(jitport_ring_client_free(client));
  return NULL;
}

static int last_word;

static void *run(void *unused) {
  OK(jitport_ring_server_run(server));
  CHECK(last_word == 1);
  OK(jitport_ring_server_free(server));
  return NULL;
}

static void clients_share_jobs_with_a_handler(void) {
  pthread_t serving, callers[THREADS];
  job jobs[THREADS] = {0};
  OK(jitport_ring_server_new(
      SIZED(jitport_ring_server_options, .handler = handle, .detached = detached, .ring_len = 4096),
      &server));
  pthread_create(&serving, NULL, run, NULL);
  for (int at = 0; at < THREADS; at++) pthread_create(&callers[at], NULL, call_server, &jobs[at]);
  for (int at = 0; at < THREADS; at++) pthread_join(callers[at], NULL);
  last_word = 1;
  OK(jitport_ring_server_stop(server));
  pthread_join(serving, NULL);
  for (int at = 0; at < THREADS; at++) CHECK(jobs[at].farewells == 2);
}

static void *write_numbers(void *unused) {
  for (int round = 0; round < ROUNDS; round++) {
    int *number = malloc(sizeof *number);
    *number = 1;
    OK(jitport_stream_write(near, &number, sizeof number));
  }
  return NULL;
}

static void *read_numbers(void *sum) {
  int *number;
  for (size_t len; OK(jitport_stream_read(far, &number, sizeof number, &len)), len; free(number))
    *(int *)sum += *number;
  CHECK(last_word == 2);
  return NULL;
}

static void writers_hand_memory_to_readers(void) {
  int ends[2], sums[THREADS] = {0}, sum = 0;
  pthread_t writers[THREADS], readers[THREADS];
  CHECK(socketpair(AF_UNIX, SOCK_STREAM, 0, ends) == 0);
  OK(jitport_stream_offer(ends[0], &near) || jitport_stream_accept(ends[1], &far));
  close(ends[0]), close(ends[1]);
  for (int at = 0; at < THREADS; at++) {
    pthread_create(&readers[at], NULL, read_numbers, &sums[at]);
    pthread_create(&writers[at], NULL, write_numbers, NULL);
  }
  for (int at = 0; at < THREADS; at++) pthread_join(writers[at], NULL);
  last_word = 2;
  OK(jitport_stream_free(near));
  for (int at = 0; at < THREADS; at++) pthread_join(readers[at], NULL), sum += sums[at];
  CHECK(sum == THREADS * ROUNDS);
  OK(jitport_stream_free(far));
}

int main(void) {
  clients_share_jobs_with_a_handler();
  writers_hand_memory_to_readers();
}
