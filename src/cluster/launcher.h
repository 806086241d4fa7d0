#pragma once

#include <heddle/options.h>

#include <optional>
#include <string>

namespace heddle {

/// The job as the environment and the options describe it, before any rank has met another.
struct Cluster {
  /// What started every rank: "torchrun", "Slurm" and so on. Empty if each node's first rank starts the others.
  std::string launcher = {};
  /// Without a launcher these follow from the number of devices.
  int rank = 0;
  int world_size = 1;
  /// Each is empty unless the launcher or the options give it.
  std::optional<int> local_rank = {};
  std::optional<int> local_size = {};
  std::optional<int> node_rank = {};
  std::optional<int> num_nodes = {};

  std::string address = {};
  int port = 0;
  /// torchrun's own store is listening on `port`, so rank 0 must listen on another.
  bool port_is_torchruns = false;
  std::string job_id = {};

  [[nodiscard]] bool is_one_host() const { return num_nodes == 1 || local_size == world_size; }
};

/// Throws a `UsageError` if the variables are incomplete, or contradict each other or the options.
Cluster detect_cluster(const Options& options);

/// For ranks that are threads. Throws a `UsageError` if the options or a launcher ask for a job of several processes.
void require_one_process(const Options& options);

/// Throws unless the options' counts are those that the launcher has given.
void require_same_counts(const Cluster& cluster, const Options& options);

}  // namespace heddle
