// Xbyak on the heap, with its exceptions or without.

#include <jitport_xbyak.h>

#include "heaps.h"

using jitport::XbyakAllocator;
using Xbyak::CodeGenerator;

namespace {

struct Returning : CodeGenerator {
  Returning(XbyakAllocator &allocator, int number) : CodeGenerator(4096, nullptr, &allocator) {
    mov(eax, number);
    ret();
    allocator.ready(*this);
  }

  int operator()() const { return getCode<int (*)()>()(); }
};

int negated(int number) { return -number; }

/// Its buffer moves several times before the absolute address and the long jump are resolved.
struct Growing : CodeGenerator {
  explicit Growing(XbyakAllocator &allocator) : CodeGenerator(64, Xbyak::AutoGrow, &allocator) {
    Xbyak::Label number, end;
    mov(rax, number);
    mov(edi, dword[rax]);
    jmp(end, T_NEAR);
    for (int i = 0; i < 2 << 20; i++)
      db(0xcc);
    L(end);
    mov(rax, uintptr_t(negated));
    jmp(rax);
    L(number);
    dd(42);
    allocator.ready(*this);
  }
};

void rewrite(XbyakAllocator &allocator, Returning &code, int number) {
  allocator.reopen(code);
  CHECK(has_access(code.getCode(), "rw-"));
  code.rewrite(1, number, 4);
  allocator.ready(code);
}

void generate(XbyakAllocator allocator, const jitport_heap *heap) {
  {
    Returning first(allocator, 1), second(allocator, 2);
    CHECK(first() == 1 && second() == 2 && has_access(first.getCode(), "r-x"));
    IN_A_CHILD(rewrite(allocator, first, 3), CHECK(first() == 3));
    CHECK(first() == 1);
    rewrite(allocator, first, 4);
    CHECK(first() == 4 && second() == 2);

    Growing large(allocator);
    CHECK(large.getCode<int (*)()>()() == -42);
    CodeGenerator abandoned(4096, nullptr, &allocator);
    abandoned.ret();
    CHECK(describe(heap).blocks == 4);
  }
  CHECK(describe(heap).blocks == 0);
}

template <typename Action> int errorOf(Action action) {
#ifdef XBYAK_NO_EXCEPTION
  Xbyak::ClearError();
  action();
  return Xbyak::GetError();
#else
  try {
    action();
  } catch (const Xbyak::Error &error) {
    return error;
  }
  return Xbyak::ERR_NONE;
#endif
}

void refusals() {
  jitport_heap *heap = new_heap(0, 1 << 20);
  XbyakAllocator allocator(heap);
  CHECK(errorOf([&] { CodeGenerator(2 << 20, nullptr, &allocator); }) == Xbyak::ERR_CANT_ALLOC);
  CHECK(last_error_has("budget") && describe(heap).blocks == 0);

  CodeGenerator foreign(4096, Xbyak::DontSetProtectRWE);
  CHECK(errorOf([&] { allocator.ready(foreign); }) == Xbyak::ERR_CANT_PROTECT);
}

} // namespace

int main() {
  generate(XbyakAllocator(), shared_heap());
  for (jitport_strategy strategy : STRATEGIES) {
    jitport_heap *heap = new_heap(strategy, 0);
    generate(XbyakAllocator(heap), heap);
    OK(jitport_heap_free(heap));
  }
  refusals();
}
