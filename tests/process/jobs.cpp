#include "process/jobs.h"

#include <netinet/in.h>
#include <sys/socket.h>

#include <filesystem>
#include <sstream>

#include "base/text.h"
#include "os/platform.h"

namespace heddle::testing {

std::string program(const std::string& name) {
  return std::filesystem::path(platform::executable_path()).replace_filename(name);
}

std::string with(const std::string& variables, const std::string& words) {
  // A test must not dial the address, or listen on the interface, of a cluster that it happens to be run on.
  std::string command = "exec env";
  for (const char* name : {"OMP_NUM_THREADS", "MKL_NUM_THREADS", "MASTER_ADDR", "MASTER_PORT", "GLOO_SOCKET_IFNAME",
                           "RANK", "WORLD_SIZE", "NODE_RANK", "SLURM_PROCID", "SLURM_JOB_ID", "SLURM_JOB_NODELIST",
                           "SLURM_NODELIST", "SLURM_NNODES", "HEDDLE_MAIN_ADDRESS", "HEDDLE_NETWORK_INTERFACE"}) {
    command += concat(" -u ", name);
  }
  return concat(command, " ", variables, " ", words);
}

std::string heddle_run(const std::string& flags, const std::string& words) {
  return concat(program("heddle"), " run ", flags, " ", words);
}

std::size_t occurrences(const std::string& text, const std::string& part) {
  std::size_t count = 0;
  for (auto at = text.find(part); at != std::string::npos; at = text.find(part, at + 1)) ++count;
  return count;
}

std::vector<std::string> texts_after(const std::string& label, const std::string& text) {
  std::vector<std::string> found;
  std::istringstream lines(text);
  for (std::string line; std::getline(lines, line);) {
    if (const auto at = line.find(label); at != std::string::npos) found.push_back(line.substr(at + label.size()));
  }
  return found;
}

pid_t process_of_rank(const RunningProgram& output, int rank) {
  const std::string label = concat("rank ", rank, " is ");
  output.wait_for_output(label);
  return std::stoi(texts_after(label, output.out()).back());
}

ReservedPort::ReservedPort() : socket_(keep_private(socket(AF_INET, SOCK_STREAM, 0))) {
  const int on = 1;
  sockaddr_in address = {};
  address.sin_family = AF_INET;
  address.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
  socklen_t length = sizeof(address);
  if (setsockopt(socket_.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on)) != 0 ||
      bind(socket_.get(), reinterpret_cast<sockaddr*>(&address), length) != 0 ||
      getsockname(socket_.get(), reinterpret_cast<sockaddr*>(&address), &length) != 0) {
    throw std::runtime_error("cannot reserve a port");
  }
  number_ = std::to_string(ntohs(address.sin_port));
}

void ReservedPort::listen() const { ASSERT_EQ(::listen(socket_.get(), 8), 0); }

Job::Job(Start start, int ranks, const std::string& variables, const std::string& words) : ranks_(ranks) {
  const auto run = [&](const std::string& more_variables, const std::string& command) {
    programs_.push_back(std::make_unique<RunningProgram>(with(variables + " " + more_variables, command)));
  };
  if (start == Start::kByItself) run(concat("HEDDLE_DEVICES=", ranks), words);
  if (start == Start::kHeddleRun) run("", heddle_run(concat("--devices ", ranks), words));
  for (int node = 0; start == Start::kTwoNodes && node < 2; ++node) {
    run("", heddle_run(concat("--devices ", ranks / 2, " --num-nodes 2 --node-rank ", node,
                              " --main-address 127.0.0.1 --main-port ", port_.number()),
                       words));
  }
  for (int rank = 0; start == Start::kRankVariables && rank < ranks; ++rank) {
    run(concat("HEDDLE_DEVICES=auto RANK=", rank, " WORLD_SIZE=", ranks,
               " MASTER_ADDR=127.0.0.1 MASTER_PORT=", port_.number()),
        words);
  }
}

Job::Job(std::vector<std::unique_ptr<RunningProgram>> programs, int ranks)
    : programs_(std::move(programs)), ranks_(ranks) {}

RunningProgram& Job::program_of(int rank) const { return *programs_[rank * programs_.size() / ranks_]; }

std::string Job::out() const {
  std::string text;
  for (const auto& each : programs_) text += each->out();
  return text;
}

std::string Job::errors() const {
  std::string text;
  for (const auto& each : programs_) text += each->errors();
  return text;
}

void Job::expect_success() {
  for (const auto& each : programs_) EXPECT_EQ(each->wait(), 0) << errors();
  for (const auto& each : programs_) each->wait_until_all_have_ended();
}

void Job::expect_failure(std::initializer_list<std::string> cause, int announcements) {
  for (const auto& each : programs_) EXPECT_NE(each->wait(), 0) << errors();
  for (const auto& each : programs_) each->wait_until_all_have_ended();
  const std::string announcement = "[heddle] The job failed: ";
  EXPECT_EQ(occurrences(errors(), announcement), announcements) << errors();
  for (const auto& each : programs_) {
    const std::string text = each->errors();
    const std::size_t start = text.find(announcement);
    if (start == std::string::npos) continue;
    for (const std::string& part : cause) EXPECT_THAT(text.substr(start), ::testing::HasSubstr(part));
    // Its further lines are a list of ranks and a hint.
    EXPECT_THAT(text.substr(start),
                ::testing::MatchesRegex("[^\n]*\n((  rank|Every rank|  It had not reached heddle::launch)[^\n]*\n)*"));
  }
}

}  // namespace heddle::testing
