// RuntimeDyld through LLVM's C API: llvm_c run|full|mcjit [OBJECT]

#include <jitport_llvm_c.h>

#include "heaps.h"

#include <llvm-c/Core.h>
#include <llvm-c/IRReader.h>
#include <llvm-c/LLJIT.h>

static void require(LLVMErrorRef error) {
  if (error)
    fprintf(stderr, "error: %s\n", LLVMGetErrorMessage(error)), exit(1);
}

static LLVMOrcObjectLayerRef layer(void *heap, LLVMOrcExecutionSessionRef session, const char *_) {
  return jitport_llvm_object_layer(session, heap);
}

// As PostgreSQL does, this gives the object a tracker, and removes it through that.
static int run(jitport_heap *heap, const char *path) {
  LLVMOrcLLJITBuilderRef builder = LLVMOrcCreateLLJITBuilder();
  LLVMOrcLLJITBuilderSetObjectLinkingLayerCreator(builder, layer, heap);
  LLVMOrcLLJITRef jit;
  require(LLVMOrcCreateLLJIT(&jit, builder));

  LLVMMemoryBufferRef object;
  char *message;
  CHECK(!LLVMCreateMemoryBufferWithContentsOfFile(path, &object, &message));
  LLVMOrcResourceTrackerRef tracker =
      LLVMOrcJITDylibCreateResourceTracker(LLVMOrcLLJITGetMainJITDylib(jit));
  require(LLVMOrcLLJITAddObjectFileWithRT(jit, tracker, object));
  LLVMOrcExecutorAddress entry;
  require(LLVMOrcLLJITLookup(jit, &entry, "main"));
  OK(jitport_heap_find(heap, (void *)entry, NULL, NULL));
  CHECK(has_access((void *)entry, "r-x"));
  int status = call((void *)entry);

  require(LLVMOrcResourceTrackerRemove(tracker));
  CHECK(describe(heap).blocks == 0);
  LLVMOrcReleaseResourceTracker(tracker);
  require(LLVMOrcDisposeLLJIT(jit));
  return status;
}

static LLVMModuleRef parse(LLVMContextRef context, const char *text) {
  LLVMModuleRef module;
  char *message;
  LLVMMemoryBufferRef buffer = LLVMCreateMemoryBufferWithMemoryRangeCopy(text, strlen(text), "ir");
  CHECK(!LLVMParseIRInContext(context, buffer, &module, &message));
  return module;
}

// As llvmlite does, this adds a module to an engine that has already run another.
static void mcjit(jitport_heap *heap) {
  LLVMContextRef context = LLVMContextCreate();
  LLVMModuleRef first = parse(context, "@count = global i32 20 @step = constant i32 1, align 8192 "
                                       "define i32 @next() { %step = load volatile i32, ptr @step "
                                       "%old = atomicrmw add ptr @count, i32 %step monotonic "
                                       "ret i32 %old }");
  struct LLVMMCJITCompilerOptions options;
  LLVMInitializeMCJITCompilerOptions(&options, sizeof options);
  options.MCJMM = jitport_llvm_mcjit_memory(heap);
  LLVMExecutionEngineRef engine;
  char *message;
  CHECK(!LLVMCreateMCJITCompilerForModule(&engine, first, &options, sizeof options, &message));
  CHECK(call((void *)LLVMGetFunctionAddress(engine, "next")) == 20);
  uint64_t step = LLVMGetGlobalValueAddress(engine, "step");
  CHECK(step % 8192 == 0 && has_access((void *)step, "r--"));

  LLVMAddModule(engine, parse(context, "declare i32 @next() define i32 @twice() { "
                                       "%n = call i32 @next() %m = add i32 %n, %n ret i32 %m }"));
  CHECK(call((void *)LLVMGetFunctionAddress(engine, "twice")) == 42 && describe(heap).blocks > 0);
  LLVMDisposeExecutionEngine(engine);
  CHECK(describe(heap).blocks == 0);
  LLVMContextDispose(context);
}

int main(int argc, char **argv) {
  LLVMInitializeNativeTarget();
  LLVMInitializeNativeAsmPrinter();
  if (strcmp(argv[1], "run") == 0)
    return run(new_heap(0, 0), argv[2]);
  if (strcmp(argv[1], "full") == 0)
    return run(new_heap(0, 256 << 10), argv[2]);
  for (size_t i = 0; i < sizeof STRATEGIES / sizeof *STRATEGIES; i++)
    mcjit(new_heap(STRATEGIES[i], 0));
}
