// asmjit on the heap.

#include <jitport_asmjit.h>

#include "heaps.h"

#include <asmjit/x86.h>
#include <thread>
#include <vector>

using namespace asmjit;
using jitport::AsmjitRuntime;

namespace {

using Function = int (*)(int);

struct Code : CodeHolder {
  x86::Assembler out;

  explicit Code(const JitRuntime &runtime) {
    CHECK(init(runtime.environment()) == kErrorOk && attach(&out) == kErrorOk);
  }

  /// Adds this through the base class, and compares the result with asmjit's own image of it.
  Function addTo(JitRuntime &runtime) {
    Function function;
    CHECK(runtime.add(&function, this) == kErrorOk && baseAddress() == uintptr_t(function));
    std::vector<char> image(codeSize(), 1);
    CopySectionFlags zeros = CopySectionFlags::kPadSectionBuffer | CopySectionFlags::kPadTargetBuffer;
    CHECK(copyFlattenedData(image.data(), image.size(), zeros) == kErrorOk);
    CHECK(memcmp(image.data(), (void *)function, image.size()) == 0);
    return function;
  }
};

Function adding(JitRuntime &runtime, int number) {
  Code code(runtime);
  code.out.lea(x86::eax, x86::ptr(x86::rdi, number));
  code.out.ret();
  return code.addTo(runtime);
}

void plainCode(AsmjitRuntime &runtime) {
  Function function = adding(runtime, 2);
  CHECK(function(40) == 42 && has_access((void *)function, "r-x"));
  CHECK(describe(runtime.heap()).blocks == 1);
  CHECK(runtime.release(function) == kErrorOk && describe(runtime.heap()).blocks == 0);
  CHECK(runtime.release(function) == kErrorInvalidArgument);

  Code nothing(runtime);
  CHECK(runtime.add(&function, &nothing) == kErrorNoCodeGenerated && !function);
}

int negated(int number) { return -number; }

/// A jump table in a section of its own, with zeros after it, leads to a near and a far target.
void relocatedCode(AsmjitRuntime &runtime) {
  Function near = adding(runtime, 100);
  Code code(runtime);
  x86::Assembler &out = code.out;
  Label table = out.newLabel(), cases[] = {out.newLabel(), out.newLabel()};
  out.lea(x86::rax, x86::ptr(table));
  out.mov(x86::edi, x86::edi);
  out.jmp(x86::ptr(x86::rax, x86::rdi, 3));
  out.bind(cases[0]), out.jmp(imm(near));
  out.bind(cases[1]), out.jmp(imm(negated));

  Section *data;
  CHECK(code.newSection(&data, ".data", SIZE_MAX, SectionFlags::kNone, 4096) == kErrorOk);
  out.section(data);
  out.bind(table), out.embedLabel(cases[0]), out.embedLabel(cases[1]);
  data->_virtualSize = 3000;

  Function function = code.addTo(runtime);
  CHECK(function(0) == 100 && function(1) == -1);
  CHECK((uintptr_t(function) + data->offset()) % 4096 == 0);
  size_t len;
  OK(jitport_heap_find(runtime.heap(), (void *)function, nullptr, &len));
  CHECK(len == code.codeSize());
  CHECK(runtime.release(function) == kErrorOk && runtime.release(near) == kErrorOk);
}

void threadsAndForks(AsmjitRuntime &runtime) {
  auto churn = [&](int first) {
    for (int number = first; number < first + 500; number++) {
      Function function = adding(runtime, number);
      CHECK(function(1) == number + 1 && runtime.release(function) == kErrorOk);
    }
  };
  Function kept = adding(runtime, 7);
  IN_A_CHILD(CHECK(runtime.release(kept) == kErrorOk), churn(0));
  std::thread other(churn, 1000);
  churn(2000);
  other.join();
  CHECK(kept(1) == 8 && describe(runtime.heap()).blocks == 1);
  runtime.reset();
  CHECK(describe(runtime.heap()).blocks == 0 && adding(runtime, 3)(4) == 7);
}

void refusals() {
  jitport_heap_options options = heap_options(0, 1 << 20);
  AsmjitRuntime small(&options);
  Function function;
  for (bool hasRelocation : {false, true}) {
    Code code(small);
    code.out.embedUInt8(0x90, 2 << 20);
    if (hasRelocation)
      code.out.jmp(imm(negated));
    CHECK(small.add(&function, &code) == kErrorOutOfMemory && !function);
    CHECK(last_error_has("budget") && describe(small.heap()).blocks == 0);
  }

  options.strategy = 99;
  AsmjitRuntime broken(&options);
  Code code(broken);
  code.out.ret();
  CHECK(!broken.heap() && broken.add(&function, &code) == kErrorOutOfMemory);
  CHECK(last_error_has("99 is not a strategy"));
}

} // namespace

int main() {
  for (jitport_strategy strategy : STRATEGIES) {
    jitport_heap_options options = heap_options(strategy, 0);
    AsmjitRuntime runtime(&options);
    plainCode(runtime);
    relocatedCode(runtime);
    threadsAndForks(runtime);
  }
  refusals();
}
