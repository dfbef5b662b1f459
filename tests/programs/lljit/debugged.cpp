// Links two object files into a heap in turn, with gdb told of each, and calls the first one's
// `twice` before and after the second is linked.

#include <jitport_llvm.h>

#include <llvm/ExecutionEngine/Orc/Debugging/DebuggerSupport.h>
#include <llvm/ExecutionEngine/Orc/LLJIT.h>
#include <llvm/ExecutionEngine/Orc/SelfExecutorProcessControl.h>
#include <llvm/Support/TargetSelect.h>

using namespace llvm;
using namespace llvm::orc;

int main(int, char **argv) {
  ExitOnError orExit;
  InitializeNativeTarget();
  InitializeNativeTargetAsmPrinter();
  LLJITBuilder builder;
  builder.setExecutorProcessControl(orExit(SelfExecutorProcessControl::Create(
      nullptr, nullptr, orExit(jitport::HeapMemoryManager::Create()))));
  auto jit = orExit(builder.create());
  orExit(enableDebuggerSupport(*jit));
  auto link = [&](const char *path, StringRef name) {
    orExit(jit->addObjectFile(orExit(errorOrToExpected(MemoryBuffer::getFile(path)))));
    return orExit(jit->lookup(name)).toPtr<int(int)>();
  };
  auto twice = link(argv[1], "twice");
  bool isRight = twice(1) == 3 && link(argv[2], "beside")(5) == -5 && twice(2) == 4;
  return isRight ? 0 : 1;
}
