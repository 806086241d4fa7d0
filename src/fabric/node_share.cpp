#include "fabric/node_share.h"

#include <ATen/Parallel.h>
#include <heddle/error.h>

#include <algorithm>
#include <map>
#include <sstream>

#include "base/text.h"
#include "comm/device_backend.h"
#include "compat/thread_limit.h"
#include "os/environment.h"
#include "os/platform.h"

namespace heddle {
namespace {

std::string way_to_start(int ranks_per_node, const Cluster& cluster) {
  if (cluster.launcher == "Slurm") return concat("srun --ntasks-per-node=", ranks_per_node, " PROGRAM");
  if (cluster.launcher == "torchrun") return concat("torchrun --nproc-per-node ", ranks_per_node);
  if (cluster.launcher == "Open MPI") return concat("mpirun --map-by ppr:", ranks_per_node, ":node");
  if (cluster.launcher == "MPICH") return concat("mpirun -ppn ", ranks_per_node);
  return "heddle run --num-nodes $WORLD_SIZE --node-rank $RANK PROGRAM, once on each node";
}

}  // namespace

c10::Device own_device(std::span<const c10::Device> devices, const Placement& placement, const Cluster& cluster) {
  if (devices[0].is_cpu() || devices.size() == 1) return devices[0];
  if (placement.local_size <= std::ssize(devices)) return devices[placement.local_rank];
  throw UsageError(concat("[launch] The job from ", cluster.launcher, " has ", placement.local_size,
                          " ranks on this node, which has ", devices.size(), " ", devices[0].type(), " devices."));
}

std::optional<std::string> idle_devices_notice(std::span<const c10::Device> devices, const Placement& placement,
                                               const Cluster& cluster) {
  if (devices[0].is_cpu() || placement.local_size >= std::ssize(devices)) return std::nullopt;
  return concat("The job from ", cluster.launcher, " uses ", placement.local_size, " of this node's ", devices.size(),
                " ", devices[0].type(), " devices, as each process is one rank. To use all, start it with ",
                way_to_start(static_cast<int>(devices.size()), cluster), ".");
}

std::optional<std::string> check_devices_differ(Group& world, bool may_share) {
  const CommContext& context = world.context();
  if (context.device.is_cpu() || world.size() == 1) return std::nullopt;
  const std::optional<DeviceBackend>& backend = device_backend_of(context.device.type());
  world.agree({"launch, comparing devices"});
  const std::vector<std::string> identities = world.all_gather(backend ? backend->identity_of(context.device) : "");
  if (!backend && may_share) {
    return "Each rank of this node sees one device, and Heddle cannot tell whether they are different ones.";
  }
  std::map<std::string_view, std::vector<int>> ranks_on;
  for (int rank = 0; rank < world.size(); ++rank) ranks_on[identities[rank]].push_back(rank);
  for (const std::string& identity : identities) {
    const std::vector<int>& ranks = ranks_on[identity];
    if (identity.empty() || ranks.size() == 1) continue;
    const std::string fact = concat("One ", context.device.type(), " device is given to ", name_ranks(ranks));
    if (!context.uses_device_backend) return fact + ".";
    throw UsageError(concat("[launch] ", fact, ", which ", backend.value().name,
                            " does not allow. Ask the launcher for ",
                            "a device for each process, as with --gpus-per-node under Slurm. To share on purpose, set ",
                            "ranks_per_device."));
  }
  return std::nullopt;
}

CpuShare find_cpu_share(Group& world, const Placement& placement) {
  const std::vector<int> own = platform::allowed_cpus();
  const JobBoard* board = world.context().board.get();
  world.agree({"launch, dividing the CPUs"});
  const std::vector<std::string> claims = world.all_gather(concat(placement.node_rank, " ", join(own, " ")));
  std::vector<std::vector<int>> neighbours;
  for (int rank = 0; rank < world.size(); ++rank) {
    std::istringstream numbers(claims[rank]);
    numbers.imbue(std::locale::classic());
    int node = 0;
    numbers >> node;
    // The launcher knows of containers on one node, and the board of nodes on one machine.
    if (node == placement.node_rank || board->host_of(rank) == board->host_of(placement.rank))
      neighbours.emplace_back(std::istream_iterator<int>(numbers), std::istream_iterator<int>());
  }
  CpuShare share = share_of_cpus(own, neighbours, placement.local_size);
  if (const auto quota = platform::cpu_quota())
    share.quota = *quota / (board != nullptr ? static_cast<int>(board->local_ranks().size()) : 1);
  return share;
}

std::optional<std::string> take_threads(const CpuShare& share, bool is_thread) {
  if (read_variable("OMP_NUM_THREADS") || read_variable("MKL_NUM_THREADS")) return std::nullopt;
  if (is_thread) {
    if (ThreadLimit::set(share.threads(at::get_num_threads()))) return std::nullopt;
    return "This LibTorch has one pool of CPU threads for the whole process, so the ranks and the host share it.";
  }
  // LibTorch's default counts physical cores, but knows nothing of quotas. Static, so a second launch divides the same.
  static const int kAlone = at::get_num_threads();
  if (share.threads(kAlone) != at::get_num_threads()) at::set_num_threads(share.threads(kAlone));
  return std::nullopt;
}

}  // namespace heddle
