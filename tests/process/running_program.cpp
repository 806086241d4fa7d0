#include "process/running_program.h"

#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <csignal>
#include <fstream>
#include <functional>
#include <sstream>
#include <thread>

#include "os/platform.h"

namespace heddle::testing {
namespace {

std::string contents(const std::filesystem::path& path) {
  std::ostringstream text;
  text << std::ifstream(path).rdbuf();
  return text.str();
}

void wait_until(const RunningProgram& program, const std::string& what, const std::function<bool()>& condition) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(60);
  while (!condition()) {
    if (std::chrono::steady_clock::now() > deadline) {
      throw std::runtime_error("gave up waiting for " + what + ":\n" + program.out() + program.errors());
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
  }
}

bool is_alive(pid_t pid) {
  const std::string status = contents("/proc/" + std::to_string(pid) + "/stat");
  return !status.empty() && status.find(") Z ") == std::string::npos;  // an orphan's zombie is for init to collect
}

}  // namespace

RunningProgram::RunningProgram(const std::string& command) {
  std::string script = "cd " + folder_.path().string() + " && exec >out 2>errors && " + command;
  std::string shell = "sh";
  std::string flag = "-c";
  std::array<char*, 4> arguments = {shell.data(), flag.data(), script.data(), nullptr};
  // A shell that ran the tests in the background has left SIGINT ignored.
  sigset_t all;
  sigfillset(&all);
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  posix_spawnattr_setsigdefault(&attributes, &all);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGDEF);
  const int error = posix_spawnp(&pid_, "sh", nullptr, &attributes, arguments.data(), platform::environment());
  posix_spawnattr_destroy(&attributes);
  if (error != 0) throw std::runtime_error("no sh");
}

RunningProgram::~RunningProgram() {
  if (ended_) return;
  kill(pid_, SIGKILL);
  waitpid(pid_, nullptr, 0);
}

std::string RunningProgram::out() const { return contents(folder_.path() / "out"); }

std::string RunningProgram::errors() const { return contents(folder_.path() / "errors"); }

void RunningProgram::wait_for_output(const std::string& text, int times) const {
  wait_until(*this, text, [&] {
    const std::string so_far = out();
    std::size_t at = so_far.find(text);
    for (int found = 1; found < times && at != std::string::npos; ++found) at = so_far.find(text, at + 1);
    return at != std::string::npos;
  });
}

void RunningProgram::wait_for_errors(const std::string& text) const {
  wait_until(*this, text, [&] { return errors().find(text) != std::string::npos; });
}

int RunningProgram::wait() {
  int status = 0;
  wait_until(*this, "the program to end", [&] { return waitpid(pid_, &status, WNOHANG) == pid_; });
  ended_ = true;
  return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
}

std::vector<pid_t> RunningProgram::reported_pids() const {
  std::vector<pid_t> pids;
  std::istringstream lines(out());
  for (std::string line; std::getline(lines, line);) {
    if (line.starts_with("pid ")) pids.push_back(std::stoi(line.substr(4)));
  }
  return pids;
}

void RunningProgram::wait_until_all_have_ended() const {
  wait_until(*this, "every rank to end", [&] { return std::ranges::none_of(reported_pids(), is_alive); });
}

}  // namespace heddle::testing
