#include "parallel/data_parallel.h"

#include <c10/util/ScopeExit.h>
#include <heddle/error.h>

#include <algorithm>
#include <optional>
#include <unordered_set>

#include "base/exception_text.h"
#include "base/hash.h"
#include "base/text.h"
#include "comm/rank_zero_copy.h"
#include "parallel/buffers.h"
#include "parallel/sharding/sharded_gradients.h"
#include "parallel/sharding/sharded_weights.h"
#include "parallel/sharding/whole_weights.h"
#include "parallel/whole_gradients.h"

namespace heddle {
namespace {

[[noreturn]] void throw_no_graph() {
  throw UsageError(
      "[backward] The loss does not depend on any tensor that requires a gradient. Was it detached, or computed under "
      "NoGradGuard, or is every parameter frozen?");
}

}  // namespace

DataParallel::DataParallel(Mesh mesh, Sharding sharding, c10::Device device,
                           std::optional<c10::ScalarType> autocast_dtype)
    : mesh_(std::move(mesh)), sharding_(sharding), device_(device), autocast_dtype_(autocast_dtype) {
  if (sharding.shards_parameters()) residency_ = std::make_shared<Residency>(mesh_);
}

bool DataParallel::contains(const torch::nn::Module& model) {
  live_buckets();
  return std::ranges::any_of(models_, [&](const Model& known) { return known.module.lock().get() == &model; });
}

std::shared_ptr<Bucket> DataParallel::make_bucket(std::vector<Parameter> parameters, const Addition& addition) {
  const Bucket::Shards shards{mesh_.shard->rank(), mesh_.shard->size()};
  for (Parameter& parameter : parameters) parameter.number = parameters_added_++;
  auto bucket = std::make_shared<Bucket>(std::move(parameters), device_, shards, static_cast<GradientListener&>(*this));
  bucket->shares_messages = addition.shares_messages;
  const double scale = mesh_.data->gradient_scale();
  bucket->gradients = sharding_.shards_gradients() ? make_sharded_gradients(*bucket, scale, optimizer_device())
                                                   : make_whole_gradients(*bucket, scale);
  if (sharding_.shards_parameters()) {
    const ShardHomes homes{sharding_.offloads_parameters ? at::kCPU : device_, optimizer_device()};
    bucket->weights = make_sharded_weights(*bucket, residency_, homes, autocast_dtype_, addition.copy_range);
  } else if (sharding_.shards_optimizer()) {
    bucket->weights = make_whole_weights(*bucket, optimizer_device());
  }
  return bucket;
}

void DataParallel::add(Addition addition) {
  std::vector<std::shared_ptr<Bucket>> made;
  made.reserve(addition.buckets.size());
  for (auto& parameters : addition.buckets) made.push_back(make_bucket(std::move(parameters), addition));
  buckets_.insert(buckets_.end(), made.begin(), made.end());
  const auto parts = addition.module->modules(/*include_self=*/false);
  models_.push_back({addition.module,
                     models_added_++,
                     addition.bucket_bytes,
                     addition.syncs_buffers,
                     buckets_of(*addition.module),
                     {parts.begin(), parts.end()}});
}

std::vector<std::shared_ptr<torch::nn::Module>> DataParallel::modules() const {
  std::vector<std::shared_ptr<torch::nn::Module>> modules;
  std::size_t count = 0;
  for (const Model& model : models_) count += 1 + model.parts.size();
  modules.reserve(count);
  for (const Model& model : models_) {
    modules.push_back(model.module.lock());
    for (const auto& part : model.parts) modules.push_back(part.lock());
  }
  std::erase(modules, nullptr);
  return modules;
}

std::vector<std::shared_ptr<Bucket>> DataParallel::buckets_of(const torch::nn::Module& model) const {
  std::vector<std::shared_ptr<Bucket>> buckets;
  std::unordered_set<const Bucket*> seen;
  for (const at::Tensor& tensor : model.parameters()) {
    const auto parameter = find(tensor);
    if (parameter && seen.insert(parameter->bucket).second) buckets.push_back(parameter->bucket->shared_from_this());
  }
  return buckets;
}

std::shared_ptr<Parameter> DataParallel::find(const at::Tensor& tensor) const {
  Parameter* parameter = Parameter::of(tensor);
  if (parameter == nullptr || &parameter->bucket->listener() != this) return nullptr;
  return {parameter->bucket->shared_from_this(), parameter};
}

std::vector<std::shared_ptr<Bucket>> DataParallel::live_buckets() {
  std::erase_if(models_, [](const Model& model) { return model.module.expired(); });
  std::erase_if(buckets_, [](const auto& bucket) { return bucket.expired(); });
  return {buckets_.begin(), buckets_.end()};
}

std::vector<at::Tensor> DataParallel::parameters() {
  std::vector<at::Tensor> tensors;
  for (const auto& bucket : live_buckets()) {
    for (const Parameter& parameter : bucket->parameters()) tensors.push_back(parameter.tensor);
  }
  return tensors;
}

void DataParallel::on_gradient(Parameter& parameter) {
  if (!in_backward_) {
    throw UsageError(concat("[backward] loss.backward() reached parameter \"", parameter.name, "\" of a set-up model, ",
                            "so its gradient would be neither averaged nor unscaled. Call fabric.backward(loss)."));
  }
  parameter.unsynced = true;
  if (parameter.tensor.grad().is_sparse() && std::exchange(announces_dense_gradients_, false)) {
    notice(concat("The sparse gradient of \"", parameter.name, "\" is made dense, because this strategy shards ",
                  "gradients. Under \"ddp\" it stays sparse."));
  }
  if (reduction_ != nullptr) reduction_->on_gradient(parameter);
}

at::Tensor DataParallel::place_for_gradient(const Parameter& parameter) {
  return reduction_ != nullptr ? reduction_->place_for_gradient(parameter) : at::Tensor();
}

Reduction::Pace DataParallel::pace_for(std::span<const std::shared_ptr<Bucket>> buckets) const {
  std::size_t bytes = 0;
  for (const auto& bucket : buckets) bytes += bucket->bytes();
  const auto overflows_a_bucket = [&](const Model& model) { return bytes > model.bucket_bytes; };
  if (std::ranges::none_of(models_, overflows_a_bucket)) return Reduction::Pace::kAtTheEnd;
  return sharding_.shards_gradients() ? Reduction::Pace::kOneAtATime : Reduction::Pace::kOverlapped;
}

BackwardFacts DataParallel::backward(const BackwardPass& pass, BackwardFacts own, bool sync, const Call& call) {
  own.has_graph = pass.has_graph;
  const bool syncs_ranks = sync && mesh_.data->size() > 1;
  if (!own.has_graph && mesh_.data->size() == 1) throw_no_graph();
  if (in_backward_.exchange(true)) throw UsageError("[backward] Another fabric.backward is still running.");
  if (residency_) residency_->enter_pass(/*with_gradients=*/true);
  const auto leave = c10::make_scope_exit([this] {
    if (residency_) residency_->leave_pass();
    reduction_ = nullptr;
    in_backward_ = false;
  });

  const auto buckets = live_buckets();
  // A lone rank's gradients are right without the hook.
  for (std::size_t i = 0; i < buckets.size() && mesh_.data->size() > 1; ++i) {
    for (const Parameter& parameter : buckets[i]->parameters()) {
      if (parameter.tensor.requires_grad()) require_listening(parameter);
    }
  }
  std::optional<std::vector<at::Tensor>> buffers;
  BackwardFacts all = own;
  if (sharding_.shards_gradients() || syncs_ranks) {
    Reduction reduction(mesh_, buckets, call, pace_for(buckets));
    reduction_ = &reduction;
    try {
      reduction.start(pass.due);
      if (own.has_graph) pass.run();
      if (residency_) residency_->require_no_stray_reads();
      if (syncs_ranks) buffers = synced_buffers();
      if (buffers) own.next_transfers = mix(own.next_transfers.value_or(0), fingerprint_of_forms(*buffers));
      all = reduction.finish(own);
    } catch (...) {
      reduction.abandon(text_of(std::current_exception()));
      throw;
    }
    if (!all.has_graph) throw_no_graph();
  } else if (own.has_graph) {
    pass.run();
  }
  if (!sync) return all;
  for (const auto& bucket : buckets) {
    for (Parameter& parameter : bucket->parameters()) parameter.unsynced = false;
  }
  if (buffers) copy_from_rank_zero(*mesh_.data, all.next_transfers ? *buffers : buffers_alike_on_all_ranks(call.site));
  return all;
}

std::vector<at::Tensor> DataParallel::buffers_alike_on_all_ranks(CallSite site) {
  mesh_.data->agree({"backward, comparing buffers", site});
  std::map<std::int64_t, const torch::nn::Module*> modules;
  for (const Model& model : models_) {
    if (model.syncs_buffers && !model.module.expired()) modules[model.number] = model.module.lock().get();
  }
  BufferMatch match = match_buffers(*mesh_.data, modules);
  if (!match.difference.empty() && std::exchange(announces_local_buffers_, false)) {
    notice(match.difference +
           ", so each rank keeps its own. Backward copies rank 0's whenever the shapes are the same. If the buffer "
           "belongs to each rank, write setup(model, {.sync_buffers = false}).");
  }
  return std::move(match.alike);
}

std::optional<std::vector<at::Tensor>> DataParallel::synced_buffers() const {
  if (std::ranges::none_of(models_, &Model::syncs_buffers)) return std::nullopt;
  std::vector<at::Tensor> buffers;
  for (const Model& model : models_) {
    const auto module = model.module.lock();
    if (!module || !model.syncs_buffers) continue;
    // Walked anew each time, as a module may replace a buffer; without names, which cost more than the sending.
    module->apply([&](const torch::nn::Module& part) {
      std::ranges::copy(part.buffers(/*recurse=*/false), std::back_inserter(buffers));
    });
  }
  return buffers;
}

}  // namespace heddle
