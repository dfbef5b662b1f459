// Each function that can fail names the argument that is null. Freeing null does nothing.
#include "check.h"

#define NAMES(argument, call) FAILS(INVALID, argument " is null", call)

static void *pointer;
static const void *address;
static size_t len;

static void heaps(void) {
  jitport_heap *heap;
  jitport_draft *draft;
  NAMES("heap", jitport_heap_new(NULL, NULL));
  OK(jitport_heap_new(NULL, &heap));
  NAMES("heap", jitport_heap_publish(NULL, "x", 1, &address));
  NAMES("bytes", jitport_heap_publish(heap, NULL, 1, &address));
  NAMES("entry", jitport_heap_publish(heap, "x", 1, NULL));
  NAMES("heap", jitport_heap_release(NULL, &len));
  NAMES("heap", jitport_heap_trim(NULL));
  NAMES("heap", jitport_heap_describe(NULL, SIZED(jitport_heap_info)));
  NAMES("info", jitport_heap_describe(heap, NULL));
  NAMES("heap", jitport_heap_reserve(NULL, 0, 1, 0, &address));
  NAMES("address", jitport_heap_reserve(heap, 0, 1, 0, NULL));
  NAMES("heap", jitport_heap_begin_write(NULL, &len, 1, &pointer));
  NAMES("heap", jitport_heap_end_write(NULL, &len));
  NAMES("heap", jitport_heap_patch(NULL, &len, "x", 1));
  NAMES("bytes", jitport_heap_patch(heap, &len, NULL, 1));
  NAMES("heap", jitport_heap_sync_cores(NULL));
  NAMES("heap", jitport_draft_new(NULL, 0, 1, 0, &draft, &address));
  NAMES("draft", jitport_draft_new(heap, 0, 1, 0, NULL, &address));
  NAMES("address", jitport_draft_new(heap, 0, 1, 0, &draft, NULL));
  OK(jitport_draft_new(heap, 0, 1, 0, &draft, &address));
  NAMES("draft", jitport_draft_write(NULL, 0, "x", 1));
  NAMES("bytes", jitport_draft_write(draft, 0, NULL, 1));
  NAMES("draft", jitport_draft_begin_write(NULL, &pointer));
  NAMES("writable", jitport_draft_begin_write(draft, NULL));
  NAMES("draft", jitport_draft_end_write(NULL));
  NAMES("draft", jitport_draft_shrink(NULL, 0));
  NAMES("draft", jitport_draft_publish(NULL));
  OK(jitport_draft_free(draft) || jitport_draft_free(NULL));
  OK(jitport_heap_free(heap) || jitport_heap_free(NULL));
}

static void buffers(void) {
  jitport_buffer *buffer;
  NAMES("buffer", jitport_buffer_new(0, NULL, NULL));
  OK(jitport_buffer_new(0, NULL, &buffer));
  NAMES("buffer", jitport_buffer_append(NULL, "x", 1));
  NAMES("bytes", jitport_buffer_append(buffer, NULL, 1));
  NAMES("buffer", jitport_buffer_extend(NULL, 1, &pointer));
  NAMES("room", jitport_buffer_extend(buffer, 1, NULL));
  NAMES("buffer", jitport_buffer_seal(NULL));
  NAMES("buffer", jitport_buffer_bytes(NULL, &address, &len));
  NAMES("bytes", jitport_buffer_bytes(buffer, NULL, &len));
  NAMES("len", jitport_buffer_bytes(buffer, &address, NULL));
  OK(jitport_buffer_free(buffer) || jitport_buffer_free(NULL));
}

static void slabs(void) {
  jitport_result result;
  NAMES("bytes", jitport_result_new(NULL, 1, &result));
  NAMES("result", jitport_result_new("x", 1, NULL));
  NAMES("message", jitport_result_new_error(NULL, &result));
  NAMES("result", jitport_result_new_error("x", NULL));
  OK(jitport_result_free(NULL));

  jitport_slab_map *map;
  NAMES("map", jitport_slab_map_new(NULL, NULL));
  OK(jitport_slab_map_new(NULL, &map));
  NAMES("map", jitport_slab_map_reserve(NULL, 1, &pointer));
  NAMES("base", jitport_slab_map_reserve(map, 1, NULL));
  NAMES("map", jitport_slab_map_initialize(NULL, NULL, 0, NULL, 0, &pointer));
  NAMES("segments", jitport_slab_map_initialize(map, NULL, 1, NULL, 0, &pointer));
  NAMES("actions", jitport_slab_map_initialize(map, NULL, 0, NULL, 1, &pointer));
  NAMES("key", jitport_slab_map_initialize(map, NULL, 0, NULL, 0, NULL));
  NAMES("map", jitport_slab_map_deinitialize(NULL, &pointer, 1));
  NAMES("keys", jitport_slab_map_deinitialize(map, NULL, 1));
  NAMES("map", jitport_slab_map_release(NULL, &pointer, 1));
  NAMES("bases", jitport_slab_map_release(map, NULL, 1));
  NAMES("map", jitport_slab_map_detach(NULL));
  OK(jitport_slab_map_free(map) || jitport_slab_map_free(NULL));
}

static void executors(void) {
  jitport_executor *executor;
  NAMES("executor", jitport_executor_new(NULL, NULL));
  OK(jitport_executor_new(NULL, &executor));
  NAMES("executor", jitport_executor_add_symbol(NULL, "x", &len));
  NAMES("name", jitport_executor_add_symbol(executor, NULL, &len));
  NAMES("address", jitport_executor_add_symbol(executor, "x", NULL));
  NAMES("executor", jitport_executor_serve(NULL, SIZED(jitport_channel)));
  NAMES("channel", jitport_executor_serve(executor, NULL));
  NAMES("channel->read", jitport_executor_serve(executor, SIZED(jitport_channel)));
  NAMES("executor", jitport_executor_serve_descriptors(NULL, -1, -1));
  NAMES("executor", jitport_executor_serve_stream(NULL, -1));
  OK(jitport_executor_free(executor) || jitport_executor_free(NULL));
}

static bool knows_nothing(void *context, jitport_ring_request *request, uint64_t client,
                          uint32_t opcode, const void *bytes, size_t len) {
  return false;
}

static void rings(void) {
  jitport_ring_server *server;
  jitport_ring_server_options *options = SIZED(jitport_ring_server_options);
  NAMES("options", jitport_ring_server_new(NULL, &server));
  NAMES("options->handler", jitport_ring_server_new(options, &server));
  options->handler = knows_nothing;
  NAMES("server", jitport_ring_server_new(options, NULL));
  OK(jitport_ring_server_new(options, &server));
  NAMES("server", jitport_ring_server_run(NULL));
  NAMES("server", jitport_ring_server_poll(NULL, &(uint64_t){0}));
  NAMES("timeout_ns", jitport_ring_server_poll(server, NULL));
  NAMES("server", jitport_ring_server_stop(NULL));
  NAMES("server", jitport_ring_server_attach(NULL, -1));
  NAMES("server", jitport_ring_server_listen(NULL, -1));
  NAMES("server", jitport_ring_server_descriptor(NULL, &(int){0}));
  NAMES("descriptor", jitport_ring_server_descriptor(server, NULL));
  NAMES("request", jitport_ring_request_reply(NULL, "x", 1));
  NAMES("request", jitport_ring_request_fail(NULL, 1));

  int ends[2];
  jitport_ring_client *client;
  jitport_ring_reply reply;
  CHECK(socketpair(AF_UNIX, SOCK_STREAM, 0, ends) == 0);
  OK(jitport_ring_server_attach(server, ends[0]));
  NAMES("client", jitport_ring_client_new(ends[1], NULL));
  OK(jitport_ring_client_new(ends[1], &client));
  NAMES("client", jitport_ring_client_call(NULL, 0, "x", 1, 0, &reply));
  NAMES("bytes", jitport_ring_client_call(client, 0, NULL, 1, 0, &reply));
  NAMES("reply", jitport_ring_client_call(client, 0, "x", 1, 0, NULL));
  NAMES("client", jitport_ring_client_post(NULL, 0, "x", 1, 0));
  NAMES("bytes", jitport_ring_client_post(client, 0, NULL, 1, 0));
  NAMES("client", jitport_ring_client_request(NULL, 0, "x", 1, 0, &reply.ticket));
  NAMES("bytes", jitport_ring_client_request(client, 0, NULL, 1, 0, &reply.ticket));
  NAMES("ticket", jitport_ring_client_request(client, 0, "x", 1, 0, NULL));
  NAMES("fill", jitport_ring_client_call_in_place(client, 0, 1, NULL, NULL, 0, &reply));
  NAMES("fill", jitport_ring_client_post_in_place(client, 0, 1, NULL, NULL, 0));
  NAMES("fill", jitport_ring_client_request_in_place(client, 0, 1, NULL, NULL, 0, &reply.ticket));
  NAMES("request", jitport_ring_request_reply_in_place(NULL, 1, NULL, NULL));
  NAMES("reply", jitport_ring_client_receive_in_place(client, 0, NULL));
  NAMES("client", jitport_ring_client_receive(NULL, 0, &reply));
  NAMES("reply", jitport_ring_client_receive(client, 0, NULL));
  OK(jitport_ring_client_free(client) || jitport_ring_client_free(NULL));
  OK(jitport_ring_server_free(server) || jitport_ring_server_free(NULL));
}

static void streams(void) {
  int ends[2];
  jitport_stream *stream;
  CHECK(socketpair(AF_UNIX, SOCK_STREAM, 0, ends) == 0);
  NAMES("stream", jitport_stream_offer(ends[0], NULL));
  NAMES("stream", jitport_stream_accept(ends[0], NULL));
  OK(jitport_stream_offer(ends[0], &stream));
  NAMES("stream", jitport_stream_read(NULL, ends, 1, &len));
  NAMES("buffer", jitport_stream_read(stream, NULL, 1, &len));
  NAMES("len", jitport_stream_read(stream, ends, 1, NULL));
  NAMES("stream", jitport_stream_write(NULL, "x", 1));
  NAMES("bytes", jitport_stream_write(stream, NULL, 1));
  NAMES("stream", jitport_stream_interrupt(NULL));
  OK(jitport_stream_free(stream) || jitport_stream_free(NULL));
}

static void devices(void) {
  jitport_device_server *server;
  NAMES("server", jitport_device_server_new(NULL, NULL));
  OK(jitport_device_server_new(NULL, &server));
  NAMES("server", jitport_device_server_attach(NULL, SIZED(jitport_image), &len));
  NAMES("image", jitport_device_server_attach(server, NULL, &len));
  NAMES("image->find", jitport_device_server_attach(server, SIZED(jitport_image), &len));
  NAMES("id", jitport_device_server_attach(server, SIZED(jitport_image), NULL));
  NAMES("server", jitport_device_server_detach(NULL, 1));
  NAMES("server", jitport_device_server_flush(NULL));
  NAMES("exchange", jitport_exchange_recv(NULL, &(jitport_packet){0}));
  NAMES("exchange", jitport_exchange_send(NULL, &(jitport_packet){0}));
  NAMES("exchange", jitport_exchange_recv_bytes(NULL, &(jitport_bytes){0}));
  NAMES("exchange", jitport_exchange_send_bytes(NULL, &(jitport_bytes){0}));
  OK(jitport_device_server_free(server) || jitport_device_server_free(NULL));
}

int main(void) { heaps(), buffers(), slabs(), executors(), rings(), streams(), devices(); }
