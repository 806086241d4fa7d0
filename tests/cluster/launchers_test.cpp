// Each launcher runs on the test hosts, since they all listen on every address that they can find.

#include <csignal>
#include <cstdlib>
#include <fstream>
#include <list>

#include "base/text.h"
#include "cluster/two_hosts.h"
#include "os/platform.h"

namespace heddle::testing {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;

std::string tool(const char* variable) {
  const char* path = std::getenv(variable);
  if (path == nullptr) throw std::runtime_error(concat(variable, " is not set. Run ./dev test-cluster."));
  return path;
}

class Launchers : public TwoHosts {
 protected:
  static std::string torchrun(const std::string& flags) {
    return concat(tool("TEST_TORCHRUN"), " --no-python ", flags, " ");
  }

  /// The launcher fails, and shows the cause that rank 1 gave.
  void expect_to_pass_on_a_failure(const std::string& launcher) const {
    RunningProgram job(with("HEDDLE_DEVICES=auto", on(1, launcher + " " + program("heddle_scenarios") + " throw 1")));
    EXPECT_NE(job.wait(), 0);
    EXPECT_EQ(occurrences(job.errors(), "The job failed: rank 1 threw: the sensor is unplugged"), 1) << job.errors();
  }
};

TEST_F(Launchers, TorchrunOnOneHost) {
  expect_the_results_of_one_host(output_of(on(1, torchrun("--standalone --nproc-per-node 4") + classifier())));
  expect_to_pass_on_a_failure(torchrun("--standalone --nproc-per-node 2"));
}

TEST_F(Launchers, TorchrunWithStaticRendezvous) {
  Job job = on_both("", torchrun("--nnodes 2 --nproc-per-node 2 --node-rank $NODE --master-addr node1") + classifier());
  job.expect_success();
  expect_the_results_of_one_host(job.out());
}

TEST_F(Launchers, TorchrunWithC10dRendezvousAndARestart) {
  Job job =
      on_both(resumable_training(),
              torchrun("--nnodes 2 --nproc-per-node 2 --max-restarts 3 --rdzv-backend c10d --rdzv-endpoint node1:29400 "
                       "--rdzv-id 7") +
                  program("heddle_trainer"));
  // The rendezvous decides which host has which ranks.
  for (int look = 0; look < 6000 && occurrences(job.out(), "step 50 ") == 0; ++look) usleep(10'000);
  kill(std::stoi(texts_after("rank 3 is ", job.out()).at(0)), SIGKILL);
  for (const int rank : {0, 2}) job.program_of(rank).wait_for_output(" is ", 4);
  expect_the_weights_of_an_undisturbed_run(job);
}

TEST_F(Launchers, OpenMpi) {
  const std::string mpirun = tool("TEST_OPEN_MPI") + " --allow-run-as-root --oversubscribe --bind-to none ";
  expect_the_results_of_one_host(output_of(on(1, mpirun + "-n 4 " + classifier())));
  expect_the_results_of_one_host(
      output_of(on(1, concat(mpirun, "--prtemca plm_ssh_agent ", remote_shell(),
                             " --host node1:2,node2:2 -x MASTER_ADDR=node1 ", classifier()))));
  expect_to_pass_on_a_failure(mpirun + "-n 2");
}

TEST_F(Launchers, Mpich) {
  const std::string mpirun = tool("TEST_MPICH") + " ";
  expect_the_results_of_one_host(output_of(on(1, mpirun + "-n 4 " + classifier())));
  expect_the_results_of_one_host(
      output_of(on(1, concat(mpirun, "-launcher ssh -launcher-exec ", remote_shell(),
                             " -hosts node1,node2 -n 4 -genv MASTER_ADDR node1 ", classifier()))));
  expect_to_pass_on_a_failure(mpirun + "-n 2");
}

class Slurm : public Launchers {
 protected:
  void SetUp() override {
    Launchers::SetUp();
    const std::string here = folder();
    const std::string daemons = tool("TEST_SLURM") + "/sbin/";
    // Tasks can be bound only to CPUs that exist, so both nodes have this machine's.
    const std::string hardware = texts_after(" CPUs=", output_of(daemons + "slurmd* -C")).at(0);
    std::ofstream(folder() / "slurm.conf")
        << "ClusterName=test\nSlurmctldHost=node1\nSlurmUser=root\nAuthType=auth/munge\nAuthInfo=socket=" << here
        << "/munge\n"
        << "PluginDir=" << tool("TEST_SLURM_PLUGINS") << "\nStateSaveLocation=" << here << "/state\n"
        << "SlurmdSpoolDir=" << here << "/spool-%n\nSlurmdPidFile=" << here << "/%n.pid\nSlurmctldPidFile=" << here
        << "/control.pid\n"
        << "ProctrackType=proctrack/pgid\nTaskPlugin=task/affinity\nSelectType=select/"
           "cons_tres\nSelectTypeParameters=CR_CPU\nMpiDefault=none\nMailProg=/bin/true\n"
        << "SlurmdParameters=config_overrides\nSchedulerParameters=batch_sched_delay=0\n"
        << "NodeName=node[1-2] CPUs=" << hardware << "\nPartitionName=all Nodes=ALL Default=YES State=UP\n";
    // slurmd insists on such a plugin. This one touches nothing until it is used, which it is not.
    std::ofstream(folder() / "cgroup.conf") << "CgroupPlugin=cgroup/v1\n";
    output_of(concat(daemons, "mungekey --create --keyfile ", here, "/key"));
    daemons_
        .emplace_back(
            with("", on(1, concat(daemons, "munged --foreground --force --key-file ", here, "/key --socket ", here,
                                  "/munge --pid-file ", here, "/munge.pid --seed-file ", here, "/seed"))))
        .wait_for_errors("Created");
    // Debian's packages add "-wlm" to these names in some releases.
    daemons_.emplace_back(with(configuration(), on(1, daemons + "slurmctld* -D")))
        .wait_for_errors("Running as primary");
    for (const int node : {1, 2}) {
      std::filesystem::create_directory(folder() / concat("spool-node", node));
      daemons_.emplace_back(with(configuration(), on(node, concat(daemons, "slurmd* -D -d ", daemons, "slurmstepd*"))));
    }
  }

  void TearDown() override {
    for (; !daemons_.empty(); daemons_.pop_back()) {
      kill(daemons_.back().pid(), SIGTERM);
      daemons_.back().wait();
      if (HasFailure()) std::cout << daemons_.back().errors();
    }
    Launchers::TearDown();
  }

  [[nodiscard]] std::string configuration() const { return concat("SLURM_CONF=", folder() / "slurm.conf"); }
  [[nodiscard]] std::string client(const std::string& words) const {
    return concat("env ", configuration(), " PATH=", tool("TEST_SLURM"), "/bin:$PATH ", words);
  }

 private:
  std::list<RunningProgram> daemons_;
};

TEST_F(Slurm, RunsOnOneMachineAndOnTwo) {
  expect_the_results_of_one_host(output_of(on(1, client("srun --nodes 1 --ntasks 4 --overcommit " + classifier()))));
  expect_the_results_of_one_host(output_of(on(1, client("srun --nodes 2 --ntasks-per-node 2 " + classifier()))));
  EXPECT_THAT(
      output_of(on(1, client("srun --nodes 2 --ntasks 3 --distribution cyclic " + program("heddle") + " doctor"))),
      AllOf(HasSubstr("started by Slurm"), HasSubstr("meeting at node1:"), HasSubstr("ranks 0, 2 on node1")));
  expect_to_pass_on_a_failure(client("srun --nodes 1 --ntasks 2"));
}

TEST_F(Slurm, DoesNotDivideTheCpusThatATaskIsBoundTo) {
  const std::vector<int> cpus = platform::allowed_cpus();
  ASSERT_GE(cpus.size(), 2);
  const auto report_with = [&](int first, int second) {
    return output_of(on(1, client(concat("srun --nodes 1 --ntasks 2 --exclusive --cpu-bind map_cpu:", first, ",",
                                         second, " ", program("heddle"), " doctor"))));
  };
  EXPECT_THAT(report_with(cpus[0], cpus[1]), AllOf(HasSubstr(" 1 usable"), HasSubstr("threads per rank: 1\n")));
  EXPECT_THAT(report_with(cpus[0], cpus[0]), HasSubstr("threads per rank: 1, ranks share cores\n"));
}

TEST_F(Slurm, ASignalToABatchJobStopsAllRanksAtOneStep) {
  std::ofstream(folder() / "job.sh") << "#!/bin/sh\n#SBATCH --nodes=2\n#SBATCH --ntasks-per-node=2\nsrun "
                                     << program("heddle_trainer") << '\n';
  RunningProgram batch(
      with("", on(1, client(concat("sbatch --wait --open-mode append --output $PWD/out ", folder() / "job.sh")))));
  batch.wait_for_output("step 10 ");
  output_of(on(1, client("scancel --signal USR1 1")));
  EXPECT_EQ(batch.wait(), 0) << batch.out();
  const auto steps = texts_after(" stopped at step ", batch.out());
  EXPECT_THAT(steps, AllOf(::testing::SizeIs(4), ::testing::Each(steps.at(0))));
}

}  // namespace
}  // namespace heddle::testing
