#pragma once

#include <cstdint>
#include <map>
#include <mutex>
#include <optional>
#include <span>
#include <string>

#include "parallel/data_parallel.h"
#include "parallel/drift/gradient_witness.h"
#include "parallel/drift/lone_tensors.h"

namespace heddle {

/// Warns if the data ranks stop training one model: once for parameters, and once for tensors outside every model.
///
/// Weights are compared after backward, and gradients before the step, because a sharded step makes the ranks agree
/// again, on wrong values. It only warns, since a program may mean its ranks to differ.
class ReplicaCheck {
 public:
  ReplicaCheck(DataParallel& models, c10::Device device);
  ~ReplicaCheck();
  ReplicaCheck(const ReplicaCheck&) = delete;
  ReplicaCheck& operator=(const ReplicaCheck&) = delete;

  /// Returns this rank's `BackwardFacts::replica_check`.
  std::int64_t before_backward(const at::Tensor& loss, bool sync, CallSite site);
  /// Takes that of all ranks. Collective, unless it is 0.
  void after_backward(std::int64_t check);
  /// Not collective, and safe from several threads.
  void before_step(std::span<const std::shared_ptr<Parameter>> parameters);
  /// Collective. Throws if sharded parameters have new data on only some ranks, which no file could describe.
  void before_save(CallSite site);

 private:
  using Digests = std::map<std::string, std::uint64_t>;
  struct Difference {
    std::string key;
    int rank;
  };

  void compare_weights(Sampling sampling);
  void compare_lone_tensors();
  void require_same_new_data();
  /// The first key under which some rank has another digest than the first rank. The same on all ranks.
  [[nodiscard]] std::optional<Difference> compare(const Digests& own) const;
  void report_gradients();
  void warn_of_parameters(const std::string& text);

  DataParallel& models_;
  Group& data_;
  c10::Device device_;
  std::int64_t synced_passes_ = 0;
  LoneTensors lone_tensors_;
  // All ranks set these together, and stop comparing.
  bool weights_differ_ = false;
  bool lone_tensors_differ_ = false;

  std::recursive_mutex mutex_;  // for the rest
  std::int64_t passes_ = 0;
  GradientWitness gradients_;
  bool warns_of_parameters_;
};

}  // namespace heddle
