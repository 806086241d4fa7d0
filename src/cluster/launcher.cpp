#include "cluster/launcher.h"

#include <heddle/error.h>
#include <unistd.h>

#include <limits>

#include "base/text.h"
#include "cluster/slurm_lists.h"
#include "os/environment.h"
#include "os/platform.h"

namespace heddle {
namespace {

constexpr int kDefaultPort = 29400;  // as for `fabric run`
constexpr int kLargestPort = 65535;
constexpr int kMostRanks = 1 << 20;

std::optional<int> read_number(const char* name, int least, int most) {
  const auto text = read_variable(name);
  if (!text) return std::nullopt;
  const auto value = parse_integer(*text);
  if (!value || *value < least || *value > most) {
    throw UsageError(
        concat("[launch] ", name, "=\"", *text, "\" is not a whole number from ", least, " to ", most, "."));
  }
  return value;
}

struct RankVariables {
  const char* rank;
  const char* world_size;
  const char* local_rank;
  const char* local_size;
};

Cluster read_ranks(const char* launcher, const RankVariables& names) {
  const auto world_size = read_number(names.world_size, 1, kMostRanks);
  if (!world_size)
    throw UsageError(concat("[launch] ", launcher, " started this process without ", names.world_size, "."));
  const auto rank = read_number(names.rank, 0, *world_size - 1);
  if (!rank) {
    throw UsageError(concat("[launch] ", names.world_size, "=", *world_size,
                            " says that this process is one of a job, but ", names.rank,
                            " does not say which. Set both, or neither."));
  }
  const auto local_size = read_number(names.local_size, 1, *world_size);
  return {.launcher = launcher,
          .rank = *rank,
          .world_size = *world_size,
          .local_rank = read_number(names.local_rank, 0, local_size.value_or(*world_size) - 1),
          .local_size = local_size};
}

constexpr RankVariables kTorchVariables = {"RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"};

Cluster from_torchrun() {
  Cluster cluster = read_ranks("torchrun", kTorchVariables);
  cluster.num_nodes = read_number("GROUP_WORLD_SIZE", 1, cluster.world_size);
  cluster.node_rank = read_number("GROUP_RANK", 0, cluster.num_nodes.value_or(cluster.world_size) - 1);
  cluster.job_id = read_variable("TORCHELASTIC_RUN_ID").value_or("");
  cluster.port_is_torchruns = read_variable("TORCHELASTIC_USE_AGENT_STORE") == "True";
  return cluster;
}

Cluster from_open_mpi() {
  Cluster cluster = read_ranks("Open MPI", {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE",
                                            "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"});
  cluster.job_id = read_variable("PMIX_NAMESPACE").value_or(read_variable("OMPI_MCA_ess_base_jobid").value_or(""));
  return cluster;
}

Cluster from_mpich() {
  Cluster cluster = read_ranks("MPICH", {"PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"});
  if (cluster.is_one_host()) {
    // No variable names the job, but one process serves all its ranks on a host.
    const auto server =
        platform::peer_of_local_socket(parse_integer(read_variable("PMI_FD").value_or("")).value_or(-1));
    cluster.job_id = concat("mpich-", server ? server->process : getppid());
  }
  return cluster;
}

void name_after_slurm_job(Cluster& cluster, std::int64_t step) {
  const std::int64_t job = read_number("SLURM_JOB_ID", 0, std::numeric_limits<int>::max()).value_or(0);
  cluster.job_id = concat("slurm-", job, ".", step);
  // Below the ports that the system hands out, and unlikely to be that of a neighbouring job or step.
  cluster.port = static_cast<int>(15000 + ((job + (1009 * std::abs(step))) % 10000));
}

Cluster from_slurm() {
  Cluster cluster = read_ranks(
      "Slurm", {"SLURM_PROCID", read_variable("SLURM_STEP_NUM_TASKS") ? "SLURM_STEP_NUM_TASKS" : "SLURM_NTASKS",
                "SLURM_LOCALID", ""});
  cluster.num_nodes =
      read_number(read_variable("SLURM_STEP_NUM_NODES") ? "SLURM_STEP_NUM_NODES" : "SLURM_NNODES", 1, kMostRanks);
  cluster.node_rank = read_number("SLURM_NODEID", 0, cluster.num_nodes.value_or(cluster.world_size) - 1);
  if (const auto counts = read_variable("SLURM_STEP_TASKS_PER_NODE"); counts && cluster.node_rank) {
    cluster.local_size = tasks_on_slurm_node(*counts, *cluster.node_rank);
  }
  name_after_slurm_job(cluster, parse_integer(read_variable("SLURM_STEP_ID").value_or("")).value_or(0));
  return cluster;
}

bool has_terminal() { return isatty(STDIN_FILENO) != 0 || isatty(STDOUT_FILENO) != 0 || isatty(STDERR_FILENO) != 0; }

/// A batch script has Slurm's variables too, and so has a shell that `srun --pty` or `salloc` gave.
/// Tasks that such a shell starts inherit its variables, but not its terminal.
bool is_one_of_slurms_tasks() {
  const auto count = [](const char* name) { return parse_integer(read_variable(name).value_or("")).value_or(1); };
  if (!read_variable("SLURM_PROCID") || (read_variable("SLURM_PTY_PORT") && has_terminal())) return false;
  if (read_variable("SLURM_STEP_NUM_TASKS")) return count("SLURM_STEP_NUM_TASKS") > 1;
  return read_variable("SLURM_STEP_ID") && count("SLURM_NTASKS") > 1;
}

/// The innermost launcher comes first: srun may start torchrun, or mpirun's helpers.
std::optional<Cluster> from_launcher() {
  if (read_variable("TORCHELASTIC_RUN_ID")) return from_torchrun();
  if (read_variable("OMPI_COMM_WORLD_SIZE")) return from_open_mpi();
  if (read_variable("PMI_SIZE") && read_variable("MPI_LOCALNRANKS")) return from_mpich();
  if (is_one_of_slurms_tasks()) return from_slurm();
  if (read_variable("PMI_SIZE").value_or("1") != "1") return from_mpich();
  if (read_variable("WORLD_SIZE").value_or("1") != "1") return read_ranks("RANK and WORLD_SIZE", kTorchVariables);
  return std::nullopt;
}

Cluster from_options(const Options& options) {
  const int nodes = options.num_nodes.value_or(1);
  if (nodes < 1 || nodes > kMostRanks)
    throw UsageError(concat("[launch] num_nodes = ", nodes, " is not a number of nodes."));
  auto node = options.node_rank;
  if (!node) node = nodes == 1 ? 0 : read_number("NODE_RANK", 0, nodes - 1);
  if (!node) {
    throw UsageError(
        concat("[launch] num_nodes = ", nodes, ", but no launcher started this process and nothing says which node it ",
               "is. On each node, run heddle run --num-nodes ", nodes, " --node-rank K --main-address HOST PROGRAM."));
  }
  if (*node < 0 || *node >= nodes) {
    throw UsageError(
        concat("[launch] node_rank = ", *node, ", but num_nodes = ", nodes, " allows 0 to ", nodes - 1, "."));
  }
  Cluster cluster{.node_rank = node, .num_nodes = nodes};
  // Each node may be a step of its own. An address from the user may be that of another allocation.
  const bool meets_by_slurm = nodes > 1 && options.main_address.empty() && !read_variable("MASTER_ADDR");
  if (meets_by_slurm && read_variable("SLURM_JOB_ID")) name_after_slurm_job(cluster, 0);
  return cluster;
}

std::string main_address(const Cluster& cluster, const Options& options) {
  if (!options.main_address.empty()) return options.main_address;
  if (auto address = read_variable("MASTER_ADDR")) return std::move(*address);
  if (cluster.is_one_host()) return "127.0.0.1";
  // Under mpirun the step is that of its helpers, which may leave the first node out.
  auto nodes = cluster.launcher == "Slurm" ? read_variable("SLURM_STEP_NODELIST") : std::nullopt;
  if (!nodes) nodes = read_variable("SLURM_JOB_NODELIST");
  if (!nodes) nodes = read_variable("SLURM_NODELIST");
  if (nodes) return first_slurm_node(*nodes);
  throw UsageError(
      "[launch] The job may span hosts, but nothing says where rank 0 is. Pass --main-address to heddle run, or give "
      "every rank MASTER_ADDR, as with mpirun -x MASTER_ADDR=HOST.");
}

}  // namespace

Cluster detect_cluster(const Options& options) {
  // With a node rank, whatever launcher there is has started one process for each node.
  const auto launched = options.node_rank ? std::nullopt : from_launcher();
  Cluster cluster = launched ? *launched : from_options(options);
  require_same_counts(cluster, options);
  if (!launched && cluster.is_one_host()) return cluster;

  const Options& chosen = cluster.port_is_torchruns ? Options() : options;
  cluster.address = main_address(cluster, chosen);
  if (cluster.address.starts_with('[') && cluster.address.ends_with(']')) {
    cluster.address = cluster.address.substr(1, cluster.address.size() - 2);
  }
  const auto port = chosen.main_port ? chosen.main_port : read_number("MASTER_PORT", 1, kLargestPort);
  cluster.port = port.value_or(cluster.port != 0 ? cluster.port : kDefaultPort);
  if (cluster.port < 1 || cluster.port > kLargestPort) {
    throw UsageError(concat("[launch] main_port = ", cluster.port, " is not from 1 to ", kLargestPort, "."));
  }
  if (!options.job_id.empty()) cluster.job_id = options.job_id;
  return cluster;
}

void require_one_process(const Options& options) {
  constexpr const char* kWayOut =
      "launch(options, function) runs every rank in this process. For a job of several processes, write auto fabric = "
      "heddle::launch(options).";
  if (options.num_nodes == 1) return;
  if (options.num_nodes) throw UsageError(concat("[launch] num_nodes = ", *options.num_nodes, ", but ", kWayOut));
  if (const auto launched = from_launcher(); launched && launched->world_size > 1) {
    throw UsageError(concat("[launch] This process is one of ", launched->world_size, " from ", launched->launcher,
                            ", but ", kWayOut, " If each process is to train by itself, set num_nodes = 1."));
  }
}

void require_same_counts(const Cluster& cluster, const Options& options) {
  if (cluster.launcher.empty()) return;
  const auto nodes = cluster.is_one_host() ? 1 : cluster.num_nodes;
  if (options.num_nodes && nodes && options.num_nodes != nodes) {
    throw UsageError(concat("[launch] num_nodes = ", *options.num_nodes, ", but the job from ", cluster.launcher,
                            " has ", *nodes, ". Make them agree, or leave num_nodes unset."));
  }
  const auto devices = options.devices.count();
  if (devices && cluster.local_size && devices != cluster.local_size) {
    throw UsageError(concat("[launch] devices = ", options.devices, ", but the job from ", cluster.launcher, " has ",
                            *cluster.local_size,
                            " on this node. Start one process for each device, or set HEDDLE_DEVICES=auto."));
  }
}

}  // namespace heddle
