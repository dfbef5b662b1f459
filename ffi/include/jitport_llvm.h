// jitport for programs that embed LLVM 19 to 22: LLJIT on the code heap, and LLJIT with its code in
// an executor. It needs C++17, and neither exceptions nor RTTI.

#ifndef JITPORT_LLVM_H
#define JITPORT_LLVM_H

#include <jitport/executor_process.h>
#include <jitport/heap_memory_manager.h>
#include <jitport/ring_transport.h>

#include <llvm/ExecutionEngine/Orc/LLJIT.h>
#include <llvm/ExecutionEngine/Orc/ObjectLinkingLayer.h>
#include <llvm/ExecutionEngine/Orc/SimpleRemoteEPC.h>
#if LLVM_VERSION_MAJOR >= 20
#include <llvm/ExecutionEngine/Orc/EHFrameRegistrationPlugin.h>
#endif
#if LLVM_VERSION_MAJOR >= 21
#include <llvm/ExecutionEngine/Orc/SelfExecutorProcessControl.h>
#else
#include <llvm/ExecutionEngine/Orc/EPCEHFrameRegistrar.h>
#endif

namespace jitport {

/// How `createInExecutor` starts an executor.
struct ExecutorOptions {
  /// The program. A name without a slash is looked for on `PATH`.
  std::string path = "jitport-executor";
  /// Its options, such as `--call-timeout=1s`.
  std::vector<std::string> arguments;
  /// The path of this LLVM's `liborc_rt.a`. Constructors, destructors and thread-local variables
  /// need it. Without it, `initialize` and `deinitialize` return an error.
  std::string orcRuntime;
};

namespace detail {

inline llvm::Error requireNoControl(const llvm::orc::LLJITBuilderState &builder) {
  if (builder.EPC || builder.ES)
    return failure("the builder already has an ExecutorProcessControl or an ExecutionSession");
  return llvm::Error::success();
}

// LLJIT refuses a number of compile threads beside a process control, whose dispatcher must have it.
inline std::unique_ptr<llvm::orc::TaskDispatcher> threadPool(llvm::orc::LLJITBuilderState &builder) {
  std::optional<size_t> limit;
  if (unsigned threads = std::exchange(builder.NumCompileThreads, 0))
    limit = threads;
  return std::make_unique<llvm::orc::DynamicThreadPoolTaskDispatcher>(limit);
}

inline llvm::Error useHeap(llvm::orc::LLJITBuilderState &builder,
                           std::unique_ptr<HeapMemoryManager> memory) {
  if (auto error = requireNoControl(builder))
    return error;
  if (!memory)
    if (auto error = HeapMemoryManager::Create().moveInto(memory))
      return error;
#if LLVM_VERSION_MAJOR >= 23
  auto owner = std::make_shared<decltype(memory)>(std::move(memory));
  builder.CreateMemoryManager = [owner](auto &) { return std::move(*owner); };
  return llvm::Error::success();
#else
  // Given a process control, LLJIT would choose its slower compiler that threads can share.
  bool isConcurrent = builder.SupportConcurrentCompilation.value_or(builder.NumCompileThreads > 0);
  builder.SupportConcurrentCompilation = isConcurrent;
  auto dispatcher = isConcurrent ? threadPool(builder) : nullptr;
  return llvm::orc::SelfExecutorProcessControl::Create(nullptr, std::move(dispatcher),
                                                       std::move(memory))
      .moveInto(builder.EPC);
#endif
}

// A layer of RuntimeDyld's does this by itself.
inline llvm::Error registerUnwindTables(llvm::orc::LLJIT &jit) {
  using llvm::orc::EHFrameRegistrationPlugin;
  auto *layer = llvm::dyn_cast<llvm::orc::ObjectLinkingLayer>(&jit.getObjLinkingLayer());
  if (!layer)
    return llvm::Error::success();
  llvm::orc::ExecutionSession &session = jit.getExecutionSession();
#if LLVM_VERSION_MAJOR >= 21
  auto plugin = EHFrameRegistrationPlugin::Create(session);
  if (!plugin)
    return plugin.takeError();
  layer->addPlugin(std::move(*plugin));
#else
  auto registrar = llvm::orc::EPCEHFrameRegistrar::Create(session);
  if (!registrar)
    return registrar.takeError();
  layer->addPlugin(std::make_unique<EHFrameRegistrationPlugin>(session, std::move(*registrar)));
#endif
  return llvm::Error::success();
}

// LLJIT's default platform would call the executor's addresses in this process.
struct NoOrcRuntime final : llvm::orc::LLJIT::PlatformSupport {
  llvm::Error initialize(llvm::orc::JITDylib &) override {
    return failure("constructors and destructors in an executor need ExecutorOptions::orcRuntime");
  }

  llvm::Error deinitialize(llvm::orc::JITDylib &library) override { return initialize(library); }

  static llvm::Expected<llvm::orc::JITDylibSP> setUp(llvm::orc::LLJIT &jit) {
    jit.setPlatformSupport(std::make_unique<NoOrcRuntime>());
    // Until LLVM 20 this was the default layer's job.
    if (LLVM_VERSION_MAJOR >= 20)
      if (auto error = registerUnwindTables(jit))
        return error;
    return nullptr;
  }
};

inline llvm::Error useOrcRuntime(llvm::orc::LLJITBuilderState &builder, const std::string &path) {
  builder.SetUpPlatform = llvm::orc::ExecutorNativePlatform(path);
#if LLVM_VERSION_MAJOR < 20
  // In an executor this runtime registers only its own unwind tables, and the default layer would
  // register those again. So the layer starts to register once the runtime is loaded.
  if (builder.CreateObjectLinkingLayer)
    return llvm::Error::success();
  // This chooses JITLink's code model only while there is no layer.
  if (auto error = builder.prepareForConstruction())
    return error;
  builder.CreateObjectLinkingLayer = [](llvm::orc::ExecutionSession &session, auto &) {
    return std::make_unique<llvm::orc::ObjectLinkingLayer>(session);
  };
  builder.SetUpPlatform = [path](llvm::orc::LLJIT &jit) -> llvm::Expected<llvm::orc::JITDylibSP> {
    auto library = llvm::orc::ExecutorNativePlatform(path)(jit);
    if (library)
      if (auto error = registerUnwindTables(jit))
        return error;
    return library;
  };
#endif
  return llvm::Error::success();
}

inline llvm::Error useExecutor(llvm::orc::LLJITBuilderState &builder,
                               const ExecutorOptions &options) {
  auto process = std::make_shared<ExecutorProcess>();
  if (auto error = process->start(options.path, options.arguments))
    return error;
  auto control = llvm::orc::SimpleRemoteEPC::Create<ExecutorTransport>(threadPool(builder),
#if LLVM_VERSION_MAJOR < 23
                                                                       {},
#endif
                                                                       process);
  if (!control) {
    process->killIfRunning();
    return control.takeError();
  }
  builder.EPC = std::move(*control);
  if (!options.orcRuntime.empty())
    return useOrcRuntime(builder, options.orcRuntime);
  if (!builder.SetUpPlatform)
    builder.SetUpPlatform = NoOrcRuntime::setUp;
  return llvm::Error::success();
}

} // namespace detail

/// As `builder.create()`, for a JIT that links into a code heap: `memory`'s, or else a new one.
template <typename Builder>
auto createOnHeap(Builder &&builder, std::unique_ptr<HeapMemoryManager> memory = nullptr)
    -> decltype(builder.create()) {
  if (auto error = detail::useHeap(builder, std::move(memory)))
    return error;
  return builder.create();
}

/// As `builder.create()`, for a JIT whose code runs in a new executor at the other end of a ring.
/// Destroying the JIT ends the executor, and waits for it.
template <typename Builder>
auto createInExecutor(Builder &&builder, const ExecutorOptions &options = ExecutorOptions())
    -> decltype(builder.create()) {
  if (auto error = detail::requireNoControl(builder))
    return error;
  llvm::Error error = detail::useExecutor(builder, options);
  auto jit = error ? decltype(builder.create())(std::move(error)) : builder.create();
  // After an early failure the builder still has the connection.
  if (!jit && builder.EPC)
    return llvm::joinErrors(jit.takeError(), std::exchange(builder.EPC, nullptr)->disconnect());
  return jit;
}

} // namespace jitport

#endif // JITPORT_LLVM_H
