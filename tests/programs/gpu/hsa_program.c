// What a program does with the real HSA runtime before it turns to jitport.
#include <assert.h>
#include <fcntl.h>
#include <hsa/hsa.h>
#include <unistd.h>

#define MUST(call) assert((call) == HSA_STATUS_SUCCESS)

// An executable with the code object at `path`, or with nothing. It is not yet frozen.
hsa_executable_t program_load(hsa_agent_t gpu, const char *path) {
  hsa_executable_t executable;
  MUST(hsa_executable_create_alt(HSA_PROFILE_FULL, HSA_DEFAULT_FLOAT_ROUNDING_MODE_DEFAULT, "",
                                 &executable));
  if (path) {
    int file = open(path, O_RDONLY);
    hsa_code_object_reader_t reader;
    MUST(hsa_code_object_reader_create_from_file(file, &reader));
    MUST(hsa_executable_load_agent_code_object(executable, gpu, reader, "", nullptr));
    close(file);
  }
  return executable;
}

void program_freeze(hsa_executable_t executable) { MUST(hsa_executable_freeze(executable, "")); }

// An integrated GPU's variables are in system memory.
const void *program_client(hsa_agent_t gpu, hsa_executable_t executable) {
  hsa_executable_symbol_t symbol;
  const void *client;
  MUST(hsa_executable_get_symbol_by_name(executable, "__llvm_rpc_client", &gpu, &symbol));
  hsa_executable_symbol_info_t address = HSA_EXECUTABLE_SYMBOL_INFO_VARIABLE_ADDRESS;
  MUST(hsa_executable_symbol_get_info(symbol, address, &client));
  return client;
}
