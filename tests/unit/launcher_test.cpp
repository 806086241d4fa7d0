#include <fcntl.h>
#include <unistd.h>

#include "cluster/launcher.h"

#include "base/text.h"
#include "cluster/slurm_lists.h"
#include "support/expect.h"
#include "support/scoped_variables.h"

namespace heddle::testing {
namespace {

/// "launcher: rank/world, local rank/size, node/nodes at address", with -1 for what is unknown.
std::string detected(const std::string& variables, const Options& options = {}) {
  const ScopedVariables environment(variables);
  const Cluster c = detect_cluster(options);
  return concat(c.launcher, ": ", c.rank, "/", c.world_size, ", ", c.local_rank.value_or(-1), "/",
                c.local_size.value_or(-1), ", ", c.node_rank.value_or(-1), "/", c.num_nodes.value_or(-1), " at ",
                c.address, ":", c.port);
}

::testing::AssertionResult refuses(const std::string& variables, const Options& options, const std::string& reason) {
  return throws<UsageError>([&] { detected(variables, options); }, {reason});
}

const std::string kSrun =
    "SLURM_JOB_ID=4321 SLURM_STEP_ID=0 SLURM_PROCID=5 SLURM_LOCALID=1 SLURM_NODEID=2 SLURM_STEP_NUM_TASKS=7 "
    "SLURM_STEP_NUM_NODES=3 SLURM_STEP_TASKS_PER_NODE=2(x2),3 SLURM_STEP_NODELIST=gpu[07-08,12] "
    "SLURM_JOB_NODELIST=gpu[01-12] ";
const std::string kTorchrun =
    "TORCHELASTIC_RUN_ID=a RANK=3 WORLD_SIZE=4 LOCAL_RANK=1 LOCAL_WORLD_SIZE=2 GROUP_RANK=1 GROUP_WORLD_SIZE=2 "
    "MASTER_ADDR=first MASTER_PORT=29500 ";
const std::string kOpenMpi =
    "OMPI_COMM_WORLD_RANK=2 OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_RANK=0 OMPI_COMM_WORLD_LOCAL_SIZE=2 ";

TEST(UnitLaunchers, AreEachRead) {
  EXPECT_EQ(detected(kSrun), "Slurm: 5/7, 1/3, 2/3 at gpu07:19321");
  EXPECT_EQ(detected(kTorchrun), "torchrun: 3/4, 1/2, 1/2 at first:29500");
  EXPECT_EQ(detected(kOpenMpi + "MASTER_ADDR=[::1]"), "Open MPI: 2/4, 0/2, -1/-1 at ::1:29400");
  EXPECT_EQ(detected("PMI_RANK=1 PMI_SIZE=2 MPI_LOCALRANKID=1 MPI_LOCALNRANKS=2"),
            "MPICH: 1/2, 1/2, -1/-1 at 127.0.0.1:29400");
  EXPECT_EQ(detected("RANK=1 WORLD_SIZE=3 MASTER_ADDR=job-master-0 MASTER_PORT=23456"),
            "RANK and WORLD_SIZE: 1/3, -1/-1, -1/-1 at job-master-0:23456");
}

TEST(UnitLaunchers, TheInnermostCounts) {
  EXPECT_EQ(detected(kSrun + kTorchrun), detected(kTorchrun));
  EXPECT_EQ(detected(kSrun + kOpenMpi), "Open MPI: 2/4, 0/2, -1/-1 at gpu01:29400");
  EXPECT_EQ(detected(kSrun + "PMI_RANK=5 PMI_SIZE=7"), detected(kSrun));
  EXPECT_EQ(detected(kSrun, {.num_nodes = 3, .node_rank = 2}), ": 0/1, -1/-1, 2/3 at gpu01:19321");
}

TEST(UnitLaunchers, ABatchScriptOrAShellIsNone) {
  EXPECT_EQ(detected("SLURM_JOB_ID=1 SLURM_PROCID=0 SLURM_NTASKS=8 SLURM_NNODES=1"), detected(""));
  const auto with_streams_on = [](const char* path) {
    const std::array usual = {dup(0), dup(1), dup(2)};
    const int replacement = open(path, O_RDWR | O_NOCTTY);
    for (const int stream : {0, 1, 2}) dup2(replacement, stream);
    std::string cluster = detected(kSrun + "SLURM_PTY_PORT=40000");
    for (const int stream : {0, 1, 2}) dup2(usual.at(stream), stream), close(usual.at(stream));
    close(replacement);
    return cluster;
  };
  EXPECT_EQ(with_streams_on("/dev/ptmx"), detected(""));
  EXPECT_EQ(with_streams_on("/dev/null"), detected(kSrun)) << "a task that the shell's srun started";
}

TEST(UnitLaunchers, ContradictionsAndGapsAreNamed) {
  EXPECT_TRUE(refuses(kTorchrun, {.devices = 4}, "devices = 4, but the job from torchrun has 2"));
  EXPECT_TRUE(refuses(kSrun, {.num_nodes = 2}, "num_nodes = 2, but the job from Slurm has 3"));
  EXPECT_TRUE(refuses(kOpenMpi, {}, "MASTER_ADDR"));
  EXPECT_TRUE(refuses("RANK=2 WORLD_SIZE=2", {}, "RANK=\"2\" is not a whole number from 0 to 1"));
  EXPECT_TRUE(refuses("RANK=0 WORLD_SIZE=two", {}, "WORLD_SIZE=\"two\""));
  EXPECT_TRUE(refuses(kTorchrun + "MASTER_PORT=70000", {}, "MASTER_PORT=\"70000\""));
  EXPECT_TRUE(refuses("", {.num_nodes = 2, .node_rank = 2}, "allows 0 to 1"));
  EXPECT_TRUE(refuses("", {.num_nodes = 2, .node_rank = 1}, "--main-address"));
}

TEST(UnitSlurmLists, GiveTheFirstNodeAndEachNodesTasks) {
  EXPECT_EQ(first_slurm_node("n[05-09,12]"), "n05");
  EXPECT_EQ(first_slurm_node("r[2-3]n[7,9]-ib,login"), "r2n7-ib");
  EXPECT_EQ(first_slurm_node("a-1,b[1-2]"), "a-1");
  for (const char* malformed : {"n[1", "n[]", "n]", ",a"}) EXPECT_THROW(first_slurm_node(malformed), UsageError);
  EXPECT_EQ(tasks_on_slurm_node("8(x12),4,2(x2)", 11), 8);
  EXPECT_EQ(tasks_on_slurm_node("8(x12),4,2(x2)", 12), 4);
  EXPECT_EQ(tasks_on_slurm_node("8(x12),4,2(x2)", 14), 2);
  for (const char* too_short : {"8(x2)", "8(x", "x,y,z"}) EXPECT_THROW(tasks_on_slurm_node(too_short, 2), UsageError);
}

}  // namespace
}  // namespace heddle::testing
