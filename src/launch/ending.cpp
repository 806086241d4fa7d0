#include "launch/ending.h"

#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstdio>
#include <ctime>
#include <fstream>
#include <iostream>
#include <nlohmann/json.hpp>
#include <thread>

#include "base/text.h"
#include "launch/console.h"
#include "launch/spawn.h"
#include "os/environment.h"

namespace heddle {
namespace {

using namespace std::chrono_literals;
using platform::ProcessState;

// The other ranks get this long to end by themselves and flush their output.
constexpr auto kPeerGrace = 1s;

void wait_while(const auto& condition, std::chrono::seconds limit) {
  const auto deadline = std::chrono::steady_clock::now() + limit;
  while (condition() && std::chrono::steady_clock::now() < deadline) std::this_thread::sleep_for(2ms);
}

/// torchrun quotes this file in the summary that it prints after the ranks' output.
void tell_torchrun(const std::string& cause) {
  const auto path = read_variable("TORCHELASTIC_ERROR_FILE");
  if (!path) return;
  const nlohmann::json details = {{"py_callstack", cause}, {"timestamp", std::to_string(std::time(nullptr))}};
  const nlohmann::json report = {{"message", {{"message", cause}, {"extraInfo", details}}}};
  std::ofstream(*path) << report.dump(-1, ' ', true, nlohmann::json::error_handler_t::replace);
}

void announce(const std::string& cause) {
  if (!send_to_console({.kind = ConsoleMessage::Kind::kFailure, .text = cause})) notice("The job failed: " + cause);
}

void shut_down_children(JobBoard& board, Supervisor& supervisor, const std::string& cause) {
  wait_while([&] { return supervisor.reap(); }, kPeerGrace);
  supervisor.kill_all();
  wait_while([&] { return supervisor.reap(); }, 5s);  // a process in a hung file system cannot be killed
  if (board.claim_announcement()) announce(cause);
  board.mark_announced();
}

/// For ranks that a launcher started. None exits before the cause is printed, because the launcher then kills the rest.
void shut_down_among_equals(JobBoard& board, const std::string& cause) {
  const auto processes_that_are = [&](ProcessState state) {
    std::vector<pid_t> processes;
    for (const int rank : board.local_ranks()) {
      const pid_t process = board.process_of(rank);
      const bool is_through = board.exit_status(rank) && state == ProcessState::kRunning;
      if (process == 0 || is_through || board.state_of(rank) == ProcessState::kDead) continue;
      if (platform::state_of_process(process) == state) processes.push_back(process);
    }
    return processes;
  };
  wait_while([&] { return !processes_that_are(ProcessState::kRunning).empty(); }, kPeerGrace);
  if (!board.claim_announcement()) return wait_while([&] { return !board.is_announced(); }, kPeerGrace);
  announce(cause);
  for (const ProcessState state : {ProcessState::kRunning, ProcessState::kStopped}) {
    for (const pid_t process : processes_that_are(state)) kill(process, SIGKILL);
  }
  board.mark_announced();
}

}  // namespace

void shut_down_failed_job(JobBoard& board, Supervisor* supervisor) {
  const std::string cause = board.failure().value().text;
  tell_torchrun(cause);
  if (supervisor != nullptr) return shut_down_children(board, *supervisor, cause);
  if (inheritance()) {
    const ProcessState parent = platform::state_of_process(board.process_of(board.local_ranks().front()));
    if (parent == ProcessState::kRunning || parent == ProcessState::kHeldByDebugger) return;  // it ends the ranks
  }
  shut_down_among_equals(board, cause);
}

void flush_output() {
  std::cout.flush();
  std::clog.flush();
  std::fflush(stdout);  // not every stream, which would wait for a thread that is reading stdin
}

void flush_and_exit(int status) {
  flush_output();
  _exit(status);
}

}  // namespace heddle
