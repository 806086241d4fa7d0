#pragma once

#include <torch/nn/module.h>

#include <atomic>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "comm/mesh.h"
#include "config/sharding.h"
#include "parallel/bucket.h"
#include "parallel/reduction.h"
#include "parallel/sharding/residency.h"

namespace heddle {

/// What computes the gradients: autograd, or a plan.
struct BackwardPass {
  /// One rank of several may have nothing to learn from in a step.
  bool has_graph;
  /// As `parameters_in_backward_order`.
  c10::function_ref<std::vector<const Parameter*>()> due;
  c10::function_ref<void()> run;
};

/// A job's models, and the backward pass that keeps them in step on all ranks.
/// A model is part of it for as long as the program holds the model or an optimizer of its parameters.
class DataParallel final : GradientListener {
 public:
  struct Addition {
    std::shared_ptr<torch::nn::Module> module;
    /// Those of its parameters that no earlier model has, by bucket.
    std::vector<std::vector<Parameter>> buckets;
    /// The most that its first bucket holds.
    std::size_t bucket_bytes;
    /// As in `Bucket`.
    bool shares_messages;
    bool syncs_buffers;
    /// Called with a parameter just before it is sharded.
    CopyRange copy_range;
  };

  DataParallel(Mesh mesh, Sharding sharding, c10::Device device, std::optional<c10::ScalarType> autocast_dtype);
  DataParallel(const DataParallel&) = delete;
  DataParallel& operator=(const DataParallel&) = delete;
  ~DataParallel() = default;

  [[nodiscard]] const Mesh& mesh() const override { return mesh_; }
  [[nodiscard]] const Sharding& sharding() const { return sharding_; }
  [[nodiscard]] c10::Device optimizer_device() const { return sharding_.offloads_optimizer ? at::kCPU : device_; }
  /// Null unless parameters are sharded.
  [[nodiscard]] Residency* residency() const { return residency_.get(); }

  [[nodiscard]] bool contains(const torch::nn::Module& model);
  void add(Addition addition);

  /// Null unless `tensor` is a parameter of one of the models. Keeps the parameter in the job.
  [[nodiscard]] std::shared_ptr<Parameter> find(const at::Tensor& tensor) const;
  [[nodiscard]] std::vector<at::Tensor> parameters();
  std::vector<std::shared_ptr<Bucket>> live_buckets();
  /// The models and the modules that were in them at setup, each before its children.
  [[nodiscard]] std::vector<std::shared_ptr<torch::nn::Module>> modules() const;
  /// The distinct buckets of a model's parameters.
  [[nodiscard]] std::vector<std::shared_ptr<Bucket>> buckets_of(const torch::nn::Module& model) const;

  /// Runs the pass. Collective, if `sync` or gradients are sharded.
  /// If it is collective, it returns the facts of all data ranks, and otherwise `own`. It fills in `has_graph` itself.
  BackwardFacts backward(const BackwardPass& pass, BackwardFacts own, bool sync, const Call& call);

 private:
  struct Model {
    std::weak_ptr<torch::nn::Module> module;
    std::int64_t number;
    std::size_t bucket_bytes;
    bool syncs_buffers;
    std::vector<std::shared_ptr<Bucket>> buckets;
    std::vector<std::weak_ptr<torch::nn::Module>> parts;
  };

  void on_gradient(Parameter& parameter) override;
  at::Tensor place_for_gradient(const Parameter& parameter) override;
  std::shared_ptr<Bucket> make_bucket(std::vector<Parameter> parameters, const Addition& addition);
  /// Empty if no model's buffers are synced.
  [[nodiscard]] std::optional<std::vector<at::Tensor>> synced_buffers() const;
  /// For when the ranks' buffers may differ in form. Collective.
  std::vector<at::Tensor> buffers_alike_on_all_ranks(CallSite site);
  [[nodiscard]] Reduction::Pace pace_for(std::span<const std::shared_ptr<Bucket>> buckets) const;

  Mesh mesh_;
  Sharding sharding_;
  c10::Device device_;
  std::optional<c10::ScalarType> autocast_dtype_;
  std::shared_ptr<Residency> residency_;
  std::vector<Model> models_;
  std::vector<std::weak_ptr<Bucket>> buckets_;
  std::int64_t models_added_ = 0;
  std::int64_t parameters_added_ = 0;
  // Each of these notices is given once, by rank 0.
  bool announces_local_buffers_ = mesh_.world->rank() == 0;
  bool announces_dense_gradients_ = mesh_.world->rank() == 0 && sharding_.shards_gradients();
  std::atomic<bool> in_backward_ = false;
  Reduction* reduction_ = nullptr;
};

}  // namespace heddle
