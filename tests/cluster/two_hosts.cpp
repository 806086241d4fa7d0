#include "cluster/two_hosts.h"

#include <unistd.h>

#include <csignal>
#include <fstream>
#include <sstream>

#include "base/text.h"
#include "examples/image_files.h"

namespace heddle::testing {
namespace {

void write_script(const std::filesystem::path& path, const std::string& text) {
  std::ofstream(path) << "#!/bin/sh\n" << text;
  std::filesystem::permissions(path, std::filesystem::perms::owner_all);
}

std::vector<double> results_in(const std::string& output) {
  std::vector<double> numbers;
  for (const char* label : {" loss ", "test accuracy "}) {
    for (const std::string& text : texts_after(label, output)) numbers.push_back(std::stod(text));
  }
  return numbers;
}

}  // namespace

std::string TwoHosts::namespace_of(int node) { return concat("heddle-", getpid(), "-node", node); }

std::string TwoHosts::output_of(const std::string& words) {
  RunningProgram command(with("", words));
  EXPECT_EQ(command.wait(), 0) << words << "\n" << command.out() << command.errors();
  return command.out();
}

void TwoHosts::SetUp() {
  for (const int node : {1, 2}) output_of("ip netns add " + namespace_of(node));
  for (const int cable : {0, 1}) {
    output_of(concat("ip -n ", namespace_of(1), " link add eth", cable, " type veth peer name eth", cable, " netns ",
                     namespace_of(2)));
  }
  for (const int node : {1, 2}) {
    const std::string ip = "ip -n " + namespace_of(node);
    output_of(ip + " link set lo up");
    for (const int cable : {0, 1}) {
      output_of(concat(ip, " address add 10.77.", cable, ".", node, "/24 dev eth", cable));
      output_of(concat(ip, " link set eth", cable, " up"));
    }
  }
  std::ofstream(folder() / "hosts") << "127.0.0.1 localhost\n10.77.0.1 node1\n10.77.0.2 node2\n";
  write_script(folder() / "enter", concat("exec ip netns exec heddle-", getpid(),
                                          "-$1 unshare --uts --mount sh -c 'hostname $0 && mount --bind ",
                                          folder() / "hosts", " /etc/hosts && exec \"$@\"' \"$@\"\n"));
  write_script(remote_shell(), concat("while [ \"${1#-}\" != \"$1\" ]; do shift; done\nhost=$1\nshift\nexec ",
                                      folder() / "enter", " $host sh -c \"$*\"\n"));
  examples::test::write_idx_split(folder(), "train", 128);
  examples::test::write_idx_split(folder(), "t10k", 101);
}

void TwoHosts::TearDown() {
  for (const int node : {1, 2}) {
    std::string left;
    for (int look = 0; look < 50; ++look, usleep(100'000)) {
      left = output_of("ip netns pids " + namespace_of(node));
      if (left.empty()) break;
    }
    EXPECT_EQ(left, "") << "processes left on node" << node;
    std::istringstream processes(left);
    for (pid_t process = 0; processes >> process;) kill(process, SIGKILL);
    output_of("ip netns delete " + namespace_of(node));
  }
}

std::string TwoHosts::on(int node, const std::string& words) const {
  return concat(folder() / "enter", " node", node, " ", words);
}

Job TwoHosts::on_both(const std::string& variables, const std::string& words) const {
  std::vector<std::unique_ptr<RunningProgram>> programs;
  for (const int node : {1, 2}) {
    programs.push_back(
        std::make_unique<RunningProgram>(concat("NODE=", node - 1, " && ", with(variables, on(node, words)))));
  }
  return {std::move(programs), 4};
}

Job TwoHosts::two_ranks_each(const std::string& variables, const std::string& words) const {
  return on_both(variables, heddle_run("--devices 2 --num-nodes 2 --node-rank $NODE --main-address node1", words));
}

std::int64_t TwoHosts::bytes_sent(int node, const std::string& interface) const {
  return std::stoll(output_of(on(node, "cat /sys/class/net/" + interface + "/statistics/tx_bytes")));
}

std::string TwoHosts::classifier() const {
  return concat(program("image_classifier"), " --accelerator cpu --precision 64-true --batch-size 8 --epochs 5 --data ",
                folder());
}

void TwoHosts::expect_the_results_of_one_host(const std::string& output) const {
  static const std::vector<double> kExpected = results_in(output_of(classifier() + " --devices 4"));
  ASSERT_THAT(kExpected, ::testing::SizeIs(6));
  EXPECT_THAT(results_in(output), ::testing::Pointwise(::testing::DoubleNear(1.5e-4), kExpected)) << output;
}

std::string TwoHosts::resumable_training() const {
  return concat("TRAINER_STEPS=100 TRAINER_CHECKPOINTS=", folder() / "saved", " TRAINER_GATE=", folder() / "gate");
}

void TwoHosts::expect_the_weights_of_an_undisturbed_run(Job& job) const {
  std::ofstream(folder() / "gate").put('\n');
  job.expect_success();
  EXPECT_EQ(occurrences(job.out(), "step 10 "), 1) << "it resumed, and did not start over";
  Job undisturbed = two_ranks_each("TRAINER_STEPS=100", program("heddle_trainer"));
  undisturbed.expect_success();
  const std::vector<std::string> expected = texts_after("weights ", undisturbed.out());
  ASSERT_THAT(expected, ::testing::SizeIs(4));
  EXPECT_EQ(texts_after("weights ", job.out()), expected);
}

}  // namespace heddle::testing
