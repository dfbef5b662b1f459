// What the programs that embed LLJIT share. A wrong result ends one with a message and status 1.
#pragma once

#include <jitport_llvm.h>

#include <llvm/ExecutionEngine/Orc/LLJIT.h>
#include <llvm/IRReader/IRReader.h>
#include <llvm/Support/SourceMgr.h>
#include <llvm/Support/TargetSelect.h>

using namespace llvm;
using namespace llvm::orc;

inline const ExitOnError orExit("error: ");

#define CHECK(condition)                                                                           \
  ((condition) ? (void)0 : orExit(createStringError(__FILE__ ":%d: %s", __LINE__, #condition)))

inline void expectError(Error error, StringRef text) {
  std::string message = toString(std::move(error));
  if (!StringRef(message).contains(text))
    orExit(createStringError("expected an error with \"" + text + "\", not \"" + message + "\""));
}

inline void startLLVM() {
  InitializeNativeTarget();
  InitializeNativeTargetAsmPrinter();
}

inline void addIR(LLJIT &jit, ResourceTrackerSP tracker, MemoryBufferRef text) {
  auto context = std::make_unique<LLVMContext>();
  SMDiagnostic problem;
  auto module = parseIR(text, problem, *context);
  if (!module)
    orExit(createStringError(problem.getMessage()));
  orExit(jit.addIRModule(tracker, ThreadSafeModule(std::move(module), std::move(context))));
}

inline std::unique_ptr<MemoryBuffer> readFile(StringRef path) {
  return orExit(errorOrToExpected(MemoryBuffer::getFile(path)));
}

inline ExecutorProcessControl &control(LLJIT &jit) {
  return jit.getExecutionSession().getExecutorProcessControl();
}
