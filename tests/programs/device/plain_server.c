// The benchmark's peer, which scans port by port from 0 as LLVM's server does, and never sleeps:
// plain_server CLIENT_ADDRESS BUFFER_ADDRESS PORTS DOORBELL_ADDRESS
// Its standard input is the device's memory. It prints a line when the client is planted.
#include "rpc.h"

int main(int argc, char **argv) {
  CHECK(argc == 5);
  map_device_memory();
  char *buffer = (char *)strtoull(argv[2], NULL, 0);
  uint32_t ports = atoi(argv[3]);
  memset(buffer, 0, buffer_size(ports, 1));
#if LAYOUT == 2
  _Atomic uint64_t *count = (void *)strtoull(argv[4], NULL, 0);
  // A server that never sleeps needs no interrupt. The count is kept off zero to spare it them.
  if (count) {
    *count = 1;
    *(doorbell *)buffer = (doorbell){count, count + 8, 1};
  }
#endif
  *(process *)strtoull(argv[1], NULL, 0) = process_at(CLIENT, buffer, ports);
  puts("planted"), fflush(stdout);

  process server = process_at(SERVER, buffer, ports);
  for (port p;;) {
    if (!server_try_open(&server, 1, &p)) continue;
    CHECK(header_of(&p)->opcode == INCREMENT);
    serve_increment(&p);
    server_close(&p);
  }
}
