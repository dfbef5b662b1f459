// LLJIT in one process: in_process heap|default ACT [FILE]

#include "../footprint.h"
#include "common.h"

#include <chrono>

using namespace llvm::jitlink;
using jitport::HeapMemoryManager;

namespace {

const jitport_heap *heap;

std::unique_ptr<LLJIT> makeJit(bool onHeap, unsigned threads = 0) {
  LLJITBuilder builder;
  builder.setNumCompileThreads(threads);
  if (!onHeap)
    return orExit(builder.create());
  auto memory = orExit(HeapMemoryManager::Create());
  heap = memory->heap();
  return orExit(jitport::createOnHeap(builder, std::move(memory)));
}

/// Runs the `main` of a file, between its constructors and destructors.
int run(LLJIT &jit, StringRef path, bool onHeap) {
  JITDylib &library = jit.getMainJITDylib();
  addFile(jit, path);
  orExit(jit.initialize(library));
  ExecutorAddr entry = orExit(jit.lookup("main"));
  if (onHeap)
    CHECK(isIn(heap, entry));
  int status = orExit(control(jit).runAsMain(entry, {}));
  orExit(jit.deinitialize(library));
  return status;
}

/// Prints the growth of memory and of mappings for 20,000 modules, and the seconds for each.
[[noreturn]] void modules(LLJIT &jit, const std::string &object) {
  constexpr int COUNT = 20'000;
  double memoryBefore = private_and_shared_memory(), mappingsBefore = mappings();
  auto start = std::chrono::steady_clock::now();
  for (int number = 0; number < COUNT; number++)
    linkAndCall(jit, jit.getMainJITDylib().getDefaultResourceTracker(), object, number);
  std::chrono::duration<double> time = std::chrono::steady_clock::now() - start;
  printf("%.0f %.0f %.9g\n", private_and_shared_memory() - memoryBefore,
         mappings() - mappingsBefore, time.count() / COUNT);
  // An older libgcc looks at the newest table first, and sorts all that it passes.
  CHECK(hasUnwindTable(orExit(jit.lookup("module_19999"))));
  fflush(stdout);
  _Exit(0);
}

/// Threads link and remove modules, and the heap ends as it began.
void removal(LLJIT &jit, const std::string &object) {
  JITDylib &library = jit.getMainJITDylib();
  size_t before = describe(heap).blocks;
  auto churn = [&](int first) {
    for (int number = first; number < first + 300; number++) {
      ResourceTrackerSP tracker = library.createResourceTracker();
      linkAndCall(jit, tracker, object, number);
      orExit(tracker->remove());
    }
  };
  std::thread others[] = {std::thread(churn, 1000), std::thread(churn, 2000)};
  churn(3000);
  for (std::thread &other : others)
    other.join();
  CHECK(describe(heap).blocks == before);

  ResourceTrackerSP tracker = library.createResourceTracker();
  ExecutorAddr function = linkAndCall(jit, tracker, object, 1);
  CHECK(describe(heap).blocks == before + 2 && hasUnwindTable(function));
  orExit(tracker->remove());
  CHECK(describe(heap).blocks == before && !hasUnwindTable(function));

  // This link is abandoned after it has been given its memory.
  std::string reported;
  jit.getExecutionSession().setErrorReporter([&](Error it) { reported = toString(std::move(it)); });
  StringRef unlinkable = "declare void @absent() define void @f() { call void @absent() ret void }";
  addIR(jit, library.getDefaultResourceTracker(), {unlinkable, "unlinkable"});
  expectError(jit.lookup("f").takeError(), "Failed to materialize");
  CHECK(StringRef(reported).contains("absent") && describe(heap).blocks == before);
}

/// A graph of one block for each section.
struct Graph : LinkGraph {
#if LLVM_VERSION_MAJOR >= 20
  Graph()
      : LinkGraph("graph", std::make_shared<SymbolStringPool>(), Triple("x86_64-linux-gnu"),
                  SubtargetFeatures(), getGenericEdgeKindName) {}
#else
  Graph() : LinkGraph("graph", Triple("x86_64-linux-gnu"), getGenericEdgeKindName) {}
#endif

  Section &section(MemProt access) {
    return createSection(allocateCString(Twine(sections_size())).data(), access);
  }

  Block &add(MemProt access, StringRef content, uint64_t alignment = 1) {
    return createContentBlock(section(access), {content.data(), content.size()}, {}, alignment, 0);
  }

  Block &addZeros(MemProt access, uint64_t len) {
    return createZeroFillBlock(section(access), len, {}, 1, 0);
  }

  /// Adds a pair of actions that note their marks. The mark `!` fails.
  void act(char finalize, char dealloc) {
    allocActions().push_back({call(finalize), call(dealloc)});
  }

  static inline std::string notes;

private:
  static auto note(const char *args, size_t len) {
    return shared::WrapperFunction<shared::SPSError(char)>::handle(args, len, [](char mark) {
             notes += mark;
             return mark == '!' ? createStringError("the action failed") : Error::success();
           }).release();
  }

  static shared::WrapperFunctionCall call(char mark) {
    using shared::WrapperFunctionCall;
    return cantFail(
        WrapperFunctionCall::Create<shared::SPSArgList<char>>(ExecutorAddr::fromPtr(note), mark));
  }
};

constexpr MemProt CODE = MemProt::Read | MemProt::Exec, DATA = MemProt::Read | MemProt::Write;

StringRef bytesOf(Block &block) { return {block.getAddress().toPtr<char *>(), block.getSize()}; }

void layout() {
  auto manager = orExit(HeapMemoryManager::Create());
  Graph graph;
  Block &aligned = graph.add(MemProt::Read, "aligned", 1 << 16);
  Block &zeros = graph.addZeros(CODE, 1000);
  graph.add(DATA, "");
  graph.add(DATA, "for a while").getSection().setMemLifetime(MemLifetime::Finalize);
  graph.act('a', 'A'), graph.act('b', '!'), graph.act('c', 'C');

  (void)graph.allocateBuffer(1); // The next byte is then likely to be odd.
  auto link = orExit(manager->allocate(nullptr, graph));
  CHECK(isAddrAligned(Align(16), aligned.getContent().data()));
  auto linked = orExit(link->finalize());
  CHECK(bytesOf(aligned) == "aligned" && aligned.getAddress().getValue() % (1 << 16) == 0);
  CHECK(bytesOf(zeros).count('\0') == 1000);
  CHECK(Graph::notes == "abc" && describe(manager->heap()).blocks == 3);
  expectError(manager->deallocate(std::move(linked)), "the action failed");
  CHECK(Graph::notes == "abcC!A" && describe(manager->heap()).blocks == 0);
}

void refusals() {
  jitport_heap_options options{};
  options.size = sizeof options, options.strategy = 99;
  expectError(HeapMemoryManager::Create(&options).takeError(), "jitport: 99 is not a strategy");
  options.strategy = 0, options.budget = 1 << 20;
  auto manager = orExit(HeapMemoryManager::Create(&options));

  Graph failing, tooLarge, writableCode;
  for (Graph *graph : {&failing, &tooLarge, &writableCode})
    graph->add(MemProt::Read, "placed first");
  failing.act('a', 'A'), failing.act('!', 'B'), failing.act('c', 'C');
  tooLarge.addZeros(DATA, 2 << 20);
  writableCode.add(CODE | DATA, "\xc3");

  auto link = orExit(manager->allocate(nullptr, failing));
  expectError(link->finalize().takeError(), "the action failed");
  CHECK(Graph::notes == "a!A");
  expectError(manager->allocate(nullptr, tooLarge).takeError(), "budget");
  expectError(manager->allocate(nullptr, writableCode).takeError(), "writable and executable");
  CHECK(describe(manager->heap()).blocks == 0);

  LLJITBuilder taken;
  taken.setExecutorProcessControl(orExit(SelfExecutorProcessControl::Create()));
  expectError(jitport::createOnHeap(taken).takeError(), "already has an ExecutorProcessControl");
}

/// The helper takes the lazy builder too, and leaves compiling on the thread that asks.
void laziness() {
  auto jit = orExit(jitport::createOnHeap(LLLazyJITBuilder()));
  std::thread::id compiler;
  jit->getIRTransformLayer().setTransform([&](ThreadSafeModule module, auto &) {
    compiler = std::this_thread::get_id();
    return module;
  });
  orExit(jit->addLazyIRModule(parse({"define i32 @f() { ret i32 5 }", "lazy"})));
  auto function = orExit(jit->lookup("f")).toPtr<int()>();
  compiler = {};
  CHECK(function() == 5 && compiler == std::this_thread::get_id());
}

} // namespace

int main(int argc, char **argv) {
  CHECK(argc >= 3);
  bool onHeap = StringRef(argv[1]) == "heap";
  StringRef act = argv[2], file = argv[argc - 1];
  startLLVM();
  if (act == "run")
    return run(*makeJit(onHeap), file, onHeap);
  else if (act == "modules")
    modules(*makeJit(onHeap), readFile(file)->getBuffer().str());
  else if (act == "removal")
    removal(*makeJit(true, 2), readFile(file)->getBuffer().str());
  else if (act == "layout")
    layout();
  else if (act == "laziness")
    laziness();
  else if (act == "refusals")
    refusals();
  else
    CHECK(!"a known act");
}
