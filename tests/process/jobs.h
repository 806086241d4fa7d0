#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <initializer_list>
#include <memory>
#include <string>
#include <vector>

#include "os/descriptor.h"
#include "process/running_program.h"

namespace heddle::testing {

/// A program of this build.
std::string program(const std::string& name);
/// A command for `RunningProgram`, of variables and then words.
std::string with(const std::string& variables, const std::string& words);
std::string heddle_run(const std::string& flags, const std::string& words);

std::size_t occurrences(const std::string& text, const std::string& part);
/// What follows `label` on each line that has it.
std::vector<std::string> texts_after(const std::string& label, const std::string& text);
/// Waits for the line "rank R is PID".
pid_t process_of_rank(const RunningProgram& output, int rank);

/// A port on loopback that only a listener with SO_REUSEADDR can take, and that the system gives to nobody else.
class ReservedPort {
 public:
  ReservedPort();
  /// Takes it for good, as a server that never answers.
  void listen() const;
  [[nodiscard]] std::string number() const { return number_; }

 private:
  Descriptor socket_;
  std::string number_;
};

/// How the processes of a job come to be.
enum class Start : std::uint8_t { kByItself, kHeddleRun, kTwoNodes, kRankVariables };

/// A job on loopback, with one `RunningProgram` for each process that a user would start.
class Job {
 public:
  Job(Start start, int ranks, const std::string& variables, const std::string& words);
  /// From programs that were started in another way, each with as many ranks.
  Job(std::vector<std::unique_ptr<RunningProgram>> programs, int ranks);

  [[nodiscard]] RunningProgram& program_of(int rank) const;
  [[nodiscard]] pid_t process_of(int rank) const { return process_of_rank(program_of(rank), rank); }
  [[nodiscard]] std::string out() const;
  [[nodiscard]] std::string errors() const;

  void expect_success();
  /// Every program fails, no rank is left, and each host's last words are one announcement with all of `cause`.
  void expect_failure(std::initializer_list<std::string> cause, int announcements = 1);

 private:
  ReservedPort port_;
  std::vector<std::unique_ptr<RunningProgram>> programs_;
  int ranks_;
};

}  // namespace heddle::testing
