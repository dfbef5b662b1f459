// RuntimeDyld on the heap, under LLJIT and MCJIT: rtdyld ACT [OBJECT]

#include <jitport_rtdyld.h>

#include "common.h"

#include <llvm/ExecutionEngine/MCJIT.h>
#include <llvm/ExecutionEngine/Orc/RTDyldObjectLinkingLayer.h>

using jitport::HeapRTDyldMemoryManager;

namespace {

constexpr size_t SMALL = 256 << 10;

const jitport_heap *newHeap(size_t budget = 0) {
  jitport_heap_options options{};
  options.size = sizeof options, options.budget = budget;
  jitport_heap *heap;
  CHECK(jitport_heap_new(&options, &heap) == JITPORT_OK);
  return heap;
}

/// The parameters of both functions differ between versions of LLVM.
std::unique_ptr<LLJIT> makeJit(const jitport_heap *heap = nullptr) {
  auto manager = [=](auto &...) { return std::make_unique<HeapRTDyldMemoryManager>(heap); };
  auto layer = [=](ExecutionSession &session, auto &...) {
    return std::make_unique<RTDyldObjectLinkingLayer>(session, manager);
  };
  return orExit(LLJITBuilder().setObjectLinkingLayerCreator(layer).create());
}

int run(StringRef path) {
  auto jit = makeJit();
  addFile(*jit, path);
  return orExit(jit->lookup("main")).toPtr<int()>()();
}

/// Each has a manager of its own. LLVM's would give each two pages.
void modules(const std::string &object) {
  const jitport_heap *heap = newHeap();
  auto jit = makeJit(heap);
  ResourceTrackerSP tracker = jit->getMainJITDylib().createResourceTracker();
  ExecutorAddr last;
  for (int number = 0; number < 2000; number++)
    last = linkAndCall(*jit, tracker, object, number);
  CHECK(isIn(heap, last));
  CHECK(hasUnwindTable(last) && describe(heap).committed < 2000 * 2 * 4096 / 10);
  orExit(tracker->remove());
  CHECK(!hasUnwindTable(last) && describe(heap).blocks == 0);
}

void full(StringRef path) {
  const jitport_heap *heap = newHeap(SMALL);
  auto jit = makeJit(heap);
  std::string reported;
  jit->getExecutionSession().setErrorReporter([&](Error it) { reported = toString(std::move(it)); });
  addFile(*jit, path);
  expectError(jit->lookup("main").takeError(), "Failed to materialize");
  CHECK(StringRef(reported).contains("budget") && describe(heap).blocks == 0);
}

/// The second module is loaded while the first is being linked, and the third after both have run.
void mcjit(const jitport_heap *heap) {
  LLVMContext context;
  auto module = [&](StringRef text) {
    SMDiagnostic problem;
    return parseIR({text, "module"}, problem, context);
  };
  EngineBuilder builder(module("declare i32 @next() "
                               "define i32 @first() { %n = call i32 @next() ret i32 %n }"));
  builder.setMCJITMemoryManager(std::make_unique<HeapRTDyldMemoryManager>(heap));
  std::unique_ptr<ExecutionEngine> engine(builder.create());
  auto call = [&](const char *name) {
    return ExecutorAddr(engine->getFunctionAddress(name)).toPtr<int()>()();
  };
  engine->addModule(module("@count = global i32 20 @zeros = global [1000000 x i8] zeroinitializer "
                           "define i32 @next() { "
                           "%n = atomicrmw add ptr @count, i32 1 monotonic ret i32 %n }"));
  CHECK(call("first") == 20);
  engine->addModule(module("declare i32 @first() @two = constant i32 2, align 8192 "
                           "define i32 @twice() { %n = call i32 @first() "
                           "%two = load volatile i32, ptr @two %m = mul i32 %n, %two ret i32 %m }"));
  CHECK(call("twice") == 42 && engine->getGlobalValueAddress("two") % 8192 == 0);
  CHECK(describe(heap).blocks > 0);
  engine.reset();
  CHECK(describe(heap).blocks == 0);
}

} // namespace

int main(int argc, char **argv) {
  CHECK(argc >= 2);
  StringRef act = argv[1], file = argv[argc - 1];
  startLLVM();
  if (act == "run")
    return run(file);
  else if (act == "modules")
    modules(readFile(file)->getBuffer().str());
  else if (act == "full")
    full(file);
  else if (act == "mcjit")
    mcjit(newHeap());
  else if (act == "full-mcjit")
    mcjit(newHeap(SMALL));
  else
    CHECK(!"a known act");
}
