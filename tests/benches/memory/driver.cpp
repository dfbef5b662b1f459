// The peers' side of the memory benchmark: driver PEER WORK prints one figure.
// work.rs does the same work, with the same random numbers, on jitport. So does the PEER "c",
// through jitport's C library.

#include "../../programs/footprint.h"

#include <asmjit/x86.h>
#include <jitport.h>
#include <jitport_asmjit.h>
#include <sys/mman.h>
#include <unistd.h>

#include <array>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string>
#include <thread>
#include <vector>

namespace {

constexpr size_t FUNCTIONS = 20'000;
constexpr size_t CHURNS = 100'000;
constexpr size_t TO_RUN = 36'800; // These make 20 MB of code.
constexpr size_t CALLS = 1'000'000;
constexpr size_t MIB = 1 << 20;

void require(bool holds, const char *what) {
  if (!holds) {
    std::fprintf(stderr, "%s failed\n", what);
    std::exit(1);
  }
}

uint8_t *map_writable(size_t len) {
  void *start = mmap(nullptr, len, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  require(start != MAP_FAILED, "mmap");
  return static_cast<uint8_t *>(start);
}

// RSS without the program's and the libraries' own files. A page with two views counts twice.
double resident_memory() {
  std::ifstream status("/proc/self/status");
  double total = 0, kib;
  for (std::string word; status >> word;)
    if ((word == "RssAnon:" || word == "RssShmem:") && status >> kib)
      total += kib * 1024;
  return total;
}

uint32_t call(const void *entry) { return ((uint32_t (*)())entry)(); }

struct Function {
  void *entry;
  size_t len;

  // Where it keeps the number that it returns.
  uint8_t *value() const { return static_cast<uint8_t *>(entry) + 1; }
};

class Asmjit {
  asmjit::JitAllocator allocator;

public:
  explicit Asmjit(const asmjit::JitAllocator::CreateParams &params) : allocator(&params) {}

  Function publish(const uint8_t *code, size_t len) {
    void *entry, *writable;
    require(allocator.alloc(&entry, &writable, len) == asmjit::kErrorOk, "alloc");
    std::memcpy(writable, code, len);
    return {entry, len};
  }

  void release(Function function) {
    require(allocator.release(function.entry) == asmjit::kErrorOk, "release");
  }

  // Only for RWX memory.
  void patch(Function function, uint32_t value) { std::memcpy(function.value(), &value, 4); }
};

class CHeap {
  jitport_heap *heap;

public:
  CHeap() { require(jitport_heap_new(nullptr, &heap) == JITPORT_OK, "jitport_heap_new"); }

  Function publish(const uint8_t *code, size_t len) {
    const void *entry;
    require(jitport_heap_publish(heap, code, len, &entry) == JITPORT_OK, "jitport_heap_publish");
    return {const_cast<void *>(entry), len};
  }

  void release(Function function) {
    require(jitport_heap_release(heap, function.entry) == JITPORT_OK, "jitport_heap_release");
  }

  void patch(Function function, uint32_t value) {
    require(jitport_heap_patch(heap, function.value(), &value, 4) == JITPORT_OK, "patching");
  }
};

struct PagePerFunction {
  Function publish(const uint8_t *code, size_t len) {
    uint8_t *entry = map_writable(len);
    std::memcpy(entry, code, len);
    require(mprotect(entry, len, PROT_READ | PROT_EXEC) == 0, "mprotect");
    return {entry, len};
  }

  void release(Function function) { munmap(function.entry, function.len); }

  void patch(Function function, uint32_t value) {
    require(mprotect(function.entry, function.len, PROT_READ | PROT_WRITE) == 0, "mprotect");
    std::memcpy(function.value(), &value, 4);
    require(mprotect(function.entry, function.len, PROT_READ | PROT_EXEC) == 0, "mprotect");
  }
};

// Makes functions of 64 to 1,024 bytes that return a random number, and calls each.
class Compiler {
  uint32_t state;
  std::array<uint8_t, 1024> code;

public:
  explicit Compiler(uint32_t seed) : state(seed) {
    code.fill(0x90);
    code[0] = 0xb8; // mov eax, ...
    code[5] = 0xc3; // ret
  }

  uint32_t random() {
    state ^= state << 13;
    state ^= state >> 17;
    return state ^= state << 5;
  }

  uint32_t last_random() const { return state; }

  template <class Heap> Function publish(Heap &heap) {
    uint32_t value = random();
    std::memcpy(&code[1], &value, 4);
    Function function = heap.publish(code.data(), 64 + value % 961);
    require(call(function.entry) == value, "a call");
    return function;
  }

  template <class Heap> std::vector<Function> publish_all(Heap &heap) {
    std::vector<Function> functions;
    functions.reserve(FUNCTIONS);
    while (functions.size() < FUNCTIONS)
      functions.push_back(publish(heap));
    return functions;
  }
};

template <class Work> double seconds(Work work) {
  auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

template <class Heap> double run_in_random_order(Heap &heap) {
  Compiler compiler(1);
  std::vector<std::pair<void *, uint32_t>> functions;
  while (functions.size() < TO_RUN) {
    void *entry = compiler.publish(heap).entry;
    functions.emplace_back(entry, compiler.last_random());
  }
  return seconds([&] {
           for (size_t turn = 0; turn < CALLS; turn++) {
             auto [entry, value] = functions[compiler.random() % TO_RUN];
             require(call(entry) == value, "a call");
           }
         }) / CALLS;
}

template <class Heap, class... Options>
double measure(const std::string &work, Options... options) {
  Compiler compiler(1);
  double memory_before = resident_memory(), mappings_before = mappings();
  Heap heap{options...};
  if (work == "publish")
    return seconds([&] { compiler.publish_all(heap); }) / FUNCTIONS;
  if (work == "run")
    return run_in_random_order(heap);
  if (work == "threads")
    return seconds([&] {
             std::thread other([&] { Compiler(2).publish_all(heap); });
             compiler.publish_all(heap);
             other.join();
           }) / (2 * FUNCTIONS);

  if (work == "one") {
    compiler.publish(heap);
    return resident_memory() - memory_before;
  }
  std::vector<Function> live = compiler.publish_all(heap);
  if (work == "memory") {
    std::vector<Function>().swap(live);
    return resident_memory() - memory_before;
  }
  if (work == "mappings") {
    for (size_t index = 0; index < FUNCTIONS; index += 2)
      heap.release(live[index]);
    return mappings() - mappings_before;
  }
  if (work == "patch")
    return seconds([&] {
             for (size_t turn = 0; turn < CHURNS; turn++) {
               uint32_t value = compiler.random();
               heap.patch(live[value % FUNCTIONS], value);
               require(call(live[value % FUNCTIONS].entry) == value, "a call");
             }
           }) / CHURNS;
  require(work == "churn", "finding the work");
  return seconds([&] {
           for (size_t turn = 0; turn < CHURNS; turn++) {
             Function &victim = live[compiler.random() % FUNCTIONS];
             heap.release(victim);
             victim = compiler.publish(heap);
           }
         }) / CHURNS;
}

// Assembles, adds and calls every function, and then releases them all.
double whole_life(asmjit::JitRuntime &&runtime, bool counts_release_alone) {
  Compiler compiler(1);
  std::vector<uint32_t (*)()> functions(FUNCTIONS);
  double adding = seconds([&] {
    for (auto &function : functions) {
      uint32_t value = compiler.random();
      asmjit::CodeHolder code;
      code.init(runtime.environment());
      asmjit::x86::Assembler assembler(&code);
      while (assembler.offset() < 58 + value % 961)
        assembler.mov(asmjit::x86::eax, value);
      assembler.ret();
      require(!runtime.add(&function, &code) && function() == value, "a call");
    }
  });
  double releasing = seconds([&] {
    for (auto function : functions)
      require(!runtime.release(function), "release");
  });
  return (releasing + (counts_release_alone ? 0 : adding)) / FUNCTIONS;
}

// Grows a buffer to 64 MiB, a MiB at a time, by mapping a larger one and copying.
double grow_by_copying() {
  std::vector<uint8_t> piece(MIB, 7);
  uint8_t *buffer = nullptr;
  double cost = seconds([&] {
    for (size_t len = 0; len < 64 * MIB; len += MIB) {
      uint8_t *grown = map_writable(len + MIB);
      if (buffer) {
        std::memcpy(grown, buffer, len);
        munmap(buffer, len);
      }
      buffer = grown;
      piece[0] = len / MIB;
      std::memcpy(buffer + len, piece.data(), MIB);
    }
  });
  for (size_t index = 0; index < 64; index++)
    require(buffer[index * MIB] == index && buffer[index * MIB + MIB - 1] == 7, "growth");
  return cost;
}

double run(const std::string &peer, const std::string &work) {
  if (work == "grow")
    return grow_by_copying();
  if (bool alone = work == "life-release"; alone || work == "life")
    return peer == "c" ? whole_life(jitport::AsmjitRuntime(), alone)
                       : whole_life(asmjit::JitRuntime(), alone);
  if (peer == "mmap")
    return measure<PagePerFunction>(work);
  if (peer == "c")
    return measure<CHeap>(work);

  // The other peers are asmjit, with the options whose words are in the name.
  using Options = asmjit::JitAllocatorOptions;
  asmjit::JitAllocator::CreateParams params{};
  for (auto [word, option] : {std::pair{"dual", Options::kUseDualMapping},
                              {"pools", Options::kUseMultiplePools},
                              {"fill", Options::kFillUnusedMemory}})
    if (peer.find(word) != std::string::npos)
      params.options |= option;
  return measure<Asmjit>(work, params);
}

} // namespace

int main(int count, char **arguments) {
  require(count == 3, "reading the arguments");
  std::printf("%.12g\n", run(arguments[1], arguments[2]));
}
