// A part of jitport_llvm.h: an executor that is this process's child.

#ifndef JITPORT_EXECUTOR_PROCESS_H
#define JITPORT_EXECUTOR_PROCESS_H

#include <jitport/ring_transport.h>

#include <cerrno>
#include <csignal>
#include <string>
#include <utility>
#include <vector>

#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

namespace jitport {

namespace detail {

// Waits for the process when it is destroyed. An executor exits once its connection has ended.
struct ExecutorProcess {
  pid_t pid = 0;
  // This side's end, until the ring has been set up.
  int socket = -1;

  ExecutorProcess() = default;
  ExecutorProcess(const ExecutorProcess &) = delete;

  ~ExecutorProcess() {
    closeSocket();
    while (pid && waitpid(pid, nullptr, 0) < 0 && errno == EINTR) {
    }
  }

  llvm::Error start(const std::string &path, std::vector<std::string> arguments) {
    auto refusal = [&](int code) {
      std::error_code cause(code, std::generic_category());
      return failure("cannot start " + path + ": " + cause.message(), cause);
    };
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends))
      return refusal(errno);
    socket = ends[0];
    // A program that is no executor may never answer.
    const timeval patience = {60, 0};
    setsockopt(socket, SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof patience);

    // The child gets its end under the number of ours, so no other child inherits either.
    std::string number = std::to_string(socket);
    arguments.insert(arguments.begin(), {path, "filedescs=" + number + "," + number, "ring"});
    std::vector<char *> argv;
    for (std::string &argument : arguments)
      argv.push_back(argument.data());
    argv.push_back(nullptr);

    posix_spawn_file_actions_t actions;
    int code = posix_spawn_file_actions_init(&actions);
    if (!code) {
      code = posix_spawn_file_actions_adddup2(&actions, ends[1], socket);
      if (!code)
        code = posix_spawnp(&pid, path.c_str(), &actions, nullptr, argv.data(), environ);
      posix_spawn_file_actions_destroy(&actions);
    }
    close(ends[1]);
    return code ? (pid = 0, refusal(code)) : llvm::Error::success();
  }

  void closeSocket() {
    if (socket >= 0)
      close(std::exchange(socket, -1));
  }

  // If the program has reaped the child itself, its number may be another process's by now.
  void killIfRunning() {
    if (waitpid(pid, nullptr, WNOHANG) == 0)
      kill(pid, SIGKILL);
    else
      pid = 0;
  }
};

// A `RingTransport` that keeps its executor, since LLJIT has no other place for it.
struct ExecutorTransport final : llvm::orc::SimpleRemoteEPCTransport {
  // In this order, so that the connection ends before the wait begins.
  std::shared_ptr<ExecutorProcess> process;
  std::unique_ptr<RingTransport> ring;

  static llvm::Expected<std::unique_ptr<ExecutorTransport>>
  Create(RingTransport::Client &client, std::shared_ptr<ExecutorProcess> process) {
    auto transport = std::make_unique<ExecutorTransport>();
    transport->ring = llvm::cantFail(RingTransport::Create(client, process->socket));
    process->closeSocket();
    transport->process = std::move(process);
    return transport;
  }

  llvm::Error start() override { return ring->start(); }

  llvm::Error sendMessage(llvm::orc::SimpleRemoteEPCOpcode opcode, uint64_t sequence,
                          llvm::orc::ExecutorAddr tag, llvm::ArrayRef<char> payload) override {
    return ring->sendMessage(opcode, sequence, tag, payload);
  }

  void disconnect() override { ring->disconnect(); }
};

} // namespace detail

} // namespace jitport

#endif // JITPORT_EXECUTOR_PROCESS_H
