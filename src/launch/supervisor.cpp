#include "launch/supervisor.h"

#include <sys/wait.h>

#include <cerrno>
#include <csignal>
#include <cstring>
#include <span>

#include "base/text.h"
#include "launch/spawn.h"

namespace heddle {

void Supervisor::start() {
  const std::scoped_lock lock(mutex_);
  for (const int rank : std::span(board_.local_ranks()).subspan(1)) {
    try {
      board_.set_before_launch(rank, true);
      const pid_t process = spawn_rank({rank, board_.descriptor()});
      running_[rank] = process;
      board_.set_process(rank, process);
    } catch (const std::exception& error) {
      board_.report({1, concat(board_.name_of(rank), " did not start: ", error.what())});
      throw;
    }
  }
}

bool Supervisor::reap() {
  const std::scoped_lock lock(mutex_);
  std::erase_if(running_, [this](const auto& entry) {
    const auto [rank, process] = entry;
    int wait_status = 0;
    const pid_t result = waitpid(process, &wait_status, WNOHANG);
    if (result == process) {
      post_end(rank, wait_status);
      return true;
    }
    if (result < 0 && errno == ECHILD) {  // the program ignores SIGCHLD, or reaps children itself
      if (!board_.exit_status(rank))
        board_.report({1, board_.name_of(rank) + " ended without returning from main" + board_.advice_on_end_of(rank)});
      return true;
    }
    return false;
  });
  return !running_.empty();
}

void Supervisor::kill_all() {
  const std::scoped_lock lock(mutex_);
  for (const auto& [rank, process] : running_) kill(process, SIGKILL);
}

void Supervisor::post_end(int rank, int wait_status) {
  if (WIFSIGNALED(wait_status)) {
    const int signal = WTERMSIG(wait_status);
    board_.report({128 + signal, board_.name_of(rank) + " " + describe_kill(signal) + board_.advice_on_end_of(rank)});
  } else {
    board_.leave(rank, WEXITSTATUS(wait_status));
  }
}

std::string describe_kill(int signal) {
  return concat("was killed by signal ", signal, " (", strsignal(signal), ")",
                signal == SIGKILL ? ", which is often a lack of memory" : "");
}

}  // namespace heddle
