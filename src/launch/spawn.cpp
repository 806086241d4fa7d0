#include "launch/spawn.h"

#include <fcntl.h>
#include <heddle/error.h>
#include <spawn.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <string>
#include <vector>

#include "base/json.h"
#include "base/text.h"
#include "launch/console.h"
#include "os/environment.h"
#include "os/platform.h"

namespace heddle {
namespace {

constexpr const char* kHandover = "HEDDLE_INTERNAL_HANDOVER";

struct ProcessStart {
  std::filesystem::path directory;
  std::vector<std::string> arguments;
  std::optional<Inheritance> inheritance;
};

ProcessStart read_process_start() {
  ProcessStart start;
  std::error_code no_directory;
  start.directory = std::filesystem::current_path(no_directory);
  start.arguments = platform::command_line();

  const auto handover = decode_json<std::vector<int>>(read_variable(kHandover).value_or(""));
  if (!handover || handover->size() != 2) return start;
  const Inheritance given{.rank = handover->front(), .board_descriptor = handover->back()};
  // The watchdog ends an orphan and says why. This wakes it if the process is stopped.
  platform::signal_when_parent_ends(SIGCONT);
  // Programs that this rank runs are not part of the job.
  unsetenv(kHandover);
  fcntl(given.board_descriptor, F_SETFD, FD_CLOEXEC);
  start.inheritance = given;
  return start;
}

const ProcessStart& process_start() {
  static const ProcessStart kStart = read_process_start();
  return kStart;
}

// Before the program's own initialisers and main, which may change directory, edit argv or work for long before
// `launch`.
[[gnu::constructor(1000)]] void capture_process_start() { process_start(); }

std::vector<char*> null_terminated(std::vector<std::string>& strings) {
  std::vector<char*> pointers;
  pointers.reserve(strings.size() + 1);
  for (std::string& text : strings) pointers.push_back(text.data());
  pointers.push_back(nullptr);
  return pointers;
}

}  // namespace

pid_t spawn_rank(const Inheritance& info) {
  const std::string program = platform::executable_path();
  std::vector<std::string> arguments = process_start().arguments;
  if (arguments.empty()) throw Error("[launch] Cannot read this process's command line. Is /proc mounted?");
  std::vector<std::string> variables = {
      concat(kHandover, "=", encode_json(std::vector{info.rank, info.board_descriptor}))};
  const std::optional<int> console = own_console();
  std::optional<OutputPipes> output;
  if (console) {
    variables.push_back(output.emplace().variable(*console));
    send_to_console({.kind = ConsoleMessage::Kind::kNewRank, .rank = info.rank, .pipes = std::move(output->reading)});
  }
  for (char** variable = platform::environment(); *variable != nullptr; ++variable) variables.emplace_back(*variable);

  const std::vector<int> sockets = platform::open_sockets();
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  // A rank would keep the program's ports busy and its connections open. Files and pipes stay: an argument may name
  // one.
  for (const int socket : sockets) {
    if (socket > STDERR_FILENO && socket != console) posix_spawn_file_actions_addclose(&actions, socket);
  }
  // Duplicating a descriptor onto itself lets it survive this exec alone.
  posix_spawn_file_actions_adddup2(&actions, info.board_descriptor, info.board_descriptor);
  if (console) {
    posix_spawn_file_actions_adddup2(&actions, *console, *console);
    posix_spawn_file_actions_adddup2(&actions, output->writing[0].get(), STDOUT_FILENO);
    posix_spawn_file_actions_adddup2(&actions, output->writing[1].get(), STDERR_FILENO);
  }
  posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0);  // only the first rank reads it
  if (!process_start().directory.empty()) {
    posix_spawn_file_actions_addchdir_np(&actions, process_start().directory.c_str());
  }

  pid_t process = 0;
  const int error = posix_spawn(&process, program.c_str(), &actions, nullptr, null_terminated(arguments).data(),
                                null_terminated(variables).data());
  posix_spawn_file_actions_destroy(&actions);
  if (error != 0) {
    errno = error;
    platform::throw_system_error(concat("start rank ", info.rank, " from ", program));
  }
  return process;
}

const std::optional<Inheritance>& inheritance() { return process_start().inheritance; }

}  // namespace heddle
