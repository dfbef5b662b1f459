// What the programs that embed LLJIT share. A wrong result ends one with a message and status 1.
#pragma once

#include <jitport_llvm.h>

#include <llvm/ExecutionEngine/Orc/LLJIT.h>
#include <llvm/IRReader/IRReader.h>
#include <llvm/Support/FormatVariadic.h>
#include <llvm/Support/SourceMgr.h>
#include <llvm/Support/TargetSelect.h>

using namespace llvm;
using namespace llvm::orc;

inline const ExitOnError orExit("error: ");

inline void fail(const char *file, int line, const char *condition) {
  orExit(createStringError("%s:%d: %s", file, line, condition));
}

#define CHECK(condition) ((condition) ? (void)0 : fail(__FILE__, __LINE__, #condition))

inline void expectError(Error error, StringRef text) {
  std::string message = toString(std::move(error));
  if (!StringRef(message).contains(text))
    orExit(createStringError("expected an error with \"" + text + "\", not \"" + message + "\""));
}

inline std::unique_ptr<MemoryBuffer> readFile(StringRef path) {
  return orExit(errorOrToExpected(MemoryBuffer::getFile(path)));
}

inline jitport_heap_info describe(const jitport_heap *heap) {
  jitport_heap_info info{};
  info.size = sizeof info;
  CHECK(jitport_heap_describe(heap, &info) == 0);
  return info;
}

inline bool isIn(const jitport_heap *heap, ExecutorAddr address) {
  return address - ExecutorAddr::fromPtr(describe(heap).range) < describe(heap).range_len;
}

extern "C" const void *_Unwind_Find_FDE(void *address, void *bases[3]);

inline bool hasUnwindTable(ExecutorAddr function) {
  void *bases[3];
  return _Unwind_Find_FDE(function.toPtr<void *>(), bases);
}

/// A copy of module.c's object that adds `number`, and the name of its function.
inline std::pair<std::unique_ptr<MemoryBuffer>, std::string> numbered(std::string object,
                                                                      int32_t number) {
  std::string name = formatv("module_{0,0+5}", number);
  size_t nameAt = object.find("module_00000"), constantAt = object.find("\x5a\x5a\x5a\x5a");
  CHECK(nameAt != object.npos && constantAt != object.npos);
  object.replace(nameAt, name.size(), name);
  support::endian::write32le(&object[constantAt], number);
  return {MemoryBuffer::getMemBufferCopy(object), name};
}

/// Links such a copy, and calls it.
inline ExecutorAddr linkAndCall(LLJIT &jit, ResourceTrackerSP tracker, const std::string &object,
                                int32_t number) {
  auto [copy, name] = numbered(object, number);
  orExit(jit.addObjectFile(tracker, std::move(copy)));
  ExecutorAddr function = orExit(jit.lookup(name));
  CHECK(function.toPtr<int(int)>()(7) == 7 + number);
  return function;
}

inline void startLLVM() {
  InitializeNativeTarget();
  InitializeNativeTargetAsmPrinter();
}

inline ThreadSafeModule parse(MemoryBufferRef text) {
  auto context = std::make_unique<LLVMContext>();
  SMDiagnostic problem;
  auto module = parseIR(text, problem, *context);
  if (!module)
    orExit(createStringError(problem.getMessage()));
  return {std::move(module), std::move(context)};
}

inline void addIR(LLJIT &jit, ResourceTrackerSP tracker, MemoryBufferRef text) {
  orExit(jit.addIRModule(tracker, parse(text)));
}

/// Adds an object file, or IR as text.
inline void addFile(LLJIT &jit, StringRef path) {
  if (path.ends_with(".o"))
    orExit(jit.addObjectFile(readFile(path)));
  else
    addIR(jit, jit.getMainJITDylib().getDefaultResourceTracker(), *readFile(path));
}

inline ExecutorProcessControl &control(LLJIT &jit) {
  return jit.getExecutionSession().getExecutorProcessControl();
}
