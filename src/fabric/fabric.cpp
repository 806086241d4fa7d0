#include <heddle/fabric.h>

#include <iostream>

#include "base/hash.h"
#include "base/text.h"
#include "comm/shared_outcome.h"
#include "comm/value_collectives.h"
#include "data/gather.h"
#include "data/loader.h"
#include "device/memory.h"
#include "device/selection.h"
#include "logging/progress_bar.h"
#include "parallel/full_parameters.h"
#include "parallel/masked_mean.h"
#include "step/backward.h"
#include "step/clip.h"
#include "step/compile/collectives.h"
#include "step/compile/trace.h"
#include "step/runtime.h"
#include "step/setup_model.h"

namespace heddle {

Fabric::Fabric(std::shared_ptr<detail::Runtime> runtime) : runtime_(std::move(runtime)) {}

torch::Device Fabric::device() const { return runtime_->device; }
Strategy Fabric::strategy() const { return name_of(runtime_->config.sharding); }
Precision Fabric::precision() const { return runtime_->config.precision; }
int Fabric::global_rank() const { return runtime_->placement.rank; }
int Fabric::local_rank() const { return runtime_->placement.local_rank; }
int Fabric::node_rank() const { return runtime_->placement.node_rank; }
int Fabric::world_size() const { return runtime_->placement.world_size; }
bool Fabric::is_global_zero() const { return global_rank() == 0; }

int Fabric::data_rank() const { return runtime_->mesh.data->rank(); }
int Fabric::data_size() const { return runtime_->mesh.data->size(); }
const DeepSpeedConfig& Fabric::deepspeed() const { return runtime_->config.deepspeed; }

Memory Fabric::memory() const { return memory_of(device()); }
void Fabric::reset_peak_memory() const { reset_peak_memory_of(device()); }

std::ostream& Fabric::out() const {
  struct Discard final : std::streambuf {
    int overflow(int character) override { return traits_type::not_eof(character); }
  };
  thread_local Discard discard;
  thread_local std::ostream sink(&discard);
  if (is_global_zero()) detail::ProgressBar::make_way();
  return is_global_zero() ? std::cout : sink;
}

void Fabric::seed(std::uint64_t seed, CallSite site) {
  runtime_->data_order.seed = broadcast(seed, 0, site);
  ++runtime_->data_order.seedings;
  const std::uint64_t common = runtime_->mesh.tensor->size() > 1 ? runtime_->data_order.seed.value_or(seed) : seed;
  const GeneratorScope draws(runtime_->generator);
  seed_generators(device(), data_rank() == 0 ? common : mix(common, data_rank()));
}

void Fabric::run_with_full_parameters(const torch::nn::Module& model, const std::function<void()>& work,
                                      CallSite site) {
  heddle::with_full_parameters(runtime_->models, model, work, site);
}

std::shared_ptr<detail::Loader> Fabric::make_loader(detail::BatchSource source,
                                                    const torch::data::DataLoaderOptions& batching,
                                                    LoaderOptions options, CallSite site) {
  const auto declared = runtime_->config.deepspeed.batch_size;
  if (declared && is_global_zero() && source.order == detail::BatchSource::Order::kShuffled &&
      std::cmp_not_equal(*declared, batching.batch_size())) {
    notice(concat("train_micro_batch_size_per_gpu is ", *declared, ", but a shuffled loader has batches of ",
                  batching.batch_size(), ". See fabric.deepspeed().batch_size."));
  }
  detail::LoaderContext context{runtime_->mesh.world,
                                runtime_->mesh.data,
                                runtime_->config.sharding.shards_parameters(),
                                {runtime_, &runtime_->data_order},
                                device()};
  return std::make_shared<detail::Loader>(std::move(source), batching, options, std::move(context), site);
}

void Fabric::setup_model(const std::function<std::shared_ptr<torch::nn::Module>()>& get_model, bool builds,
                         const ModuleOptions& options, CallSite site) {
  const auto turn = runtime_->take_turn();
  set_up_model(*runtime_, get_model, builds, options, site);
}

void Fabric::backward(const torch::Tensor& loss, BackwardOptions options, CallSite site) {
  if (auto* trace = heddle::compile::Trace::of(*runtime_)) return trace->backward(loss, options, site);
  const auto turn = runtime_->take_turn();
  run_backward(*runtime_, loss, options, site);
}

torch::Tensor Fabric::clip_gradients(torch::optim::Optimizer& optimizer, const ClipOptions& options, CallSite site) {
  if (auto* trace = heddle::compile::Trace::of(*runtime_)) return trace->clip(optimizer, options, site);
  OptimizedSet parameters(runtime_->models, device());
  parameters.refresh(optimizer);
  return run_clip(*runtime_, parameters, options, site);
}

torch::OrderedDict<std::string, torch::Tensor> Fabric::gradient_norms_of(const torch::nn::Module* model,
                                                                         CallSite site) const {
  refuse_if_recorded("calls gradient_norms, which belongs after it");
  const auto turn = runtime_->take_turn();
  return norms_by_name(*runtime_, model, site);
}

AutocastGuard Fabric::autocast() const { return {device().type(), runtime_->policy.autocast}; }

torch::Tensor Fabric::masked_mean(const torch::Tensor& values, const torch::Tensor& mask, CallSite site) const {
  return heddle::masked_mean(runtime_->mesh.data, values, mask, site);
}

void Fabric::all_reduce_leaves(detail::Leaves& leaves, Reduce op, CallSite site) const {
  if (auto* recorder = graph::Recorder::active()) {
    return heddle::compile::record_collective(
        *recorder, concat("fabric.all_reduce by operation ", static_cast<int>(op)), runtime_->mesh.world, leaves,
        [=](Group& group, detail::Leaves& own) { heddle::all_reduce(group, own, op, site); });
  }
  const auto turn = runtime_->take_turn();
  heddle::all_reduce(*runtime_->mesh.world, leaves, op, site);
}

void Fabric::broadcast_leaves(detail::Leaves& leaves, int source, CallSite site) const {
  if (auto* recorder = graph::Recorder::active()) {
    const auto send = [=, world = runtime_->mesh.world.get()](Group& group, detail::Leaves& own) {
      heddle::broadcast(group, own, &group == world ? source : 0, site);
    };
    return heddle::compile::record_collective(*recorder, concat("fabric.broadcast from ", source), runtime_->mesh.world,
                                              leaves, send);
  }
  const auto turn = runtime_->take_turn();
  heddle::broadcast(*runtime_->mesh.world, leaves, source, site);
}

std::string Fabric::broadcast(const char* text, int source, CallSite site) const {
  return broadcast(std::string(text), source, site);
}

torch::Tensor Fabric::all_gather(const torch::Tensor& tensor, CallSite site) const {
  if (is_global_zero() && tensor.defined() && tensor.requires_grad() && at::GradMode::is_enabled() &&
      !runtime_->has_warned_of_all_gather.exchange(true)) {
    notice(
        Call{"all_gather", site}.text() +
        " is given a tensor that requires a gradient, but its result has none. For a loss over all ranks' rows, call "
        "all_gather_rows. Otherwise pass tensor.detach().");
  }
  if (auto* recorder = graph::Recorder::active())
    return heddle::compile::record_all_gather(*recorder, runtime_->mesh.world, tensor, site);
  const auto turn = runtime_->take_turn();
  return heddle::all_gather(*runtime_->mesh.world, tensor, site);
}

torch::Tensor Fabric::all_gather_rows(const torch::Tensor& rows, CallSite site) const {
  if (auto* trace = heddle::compile::Trace::of(*runtime_)) return trace->all_gather_rows(rows, site);
  return runtime_->row_gatherer.gather(rows, site);
}

torch::Tensor Fabric::gather_rows(const detail::Loader& loader, const std::vector<torch::Tensor>& rows,
                                  CallSite site) const {
  const auto turn = runtime_->take_turn();
  Group alone;
  return heddle::gather_in_order(loader.is_sharded() ? *runtime_->mesh.data : alone, loader.samples_of_last_pass(),
                                 rows, device(), site);
}

void Fabric::barrier(CallSite site) const {
  const auto turn = runtime_->take_turn();
  runtime_->mesh.world->agree({"barrier", site});
}

bool Fabric::should_stop(CallSite site) {
  const auto turn = runtime_->take_turn();
  runtime_->stop_request.listen();
  return runtime_->stop_poll->should_stop({"should_stop", site});
}

void Fabric::request_stop() const noexcept { runtime_->stop_request.ask(); }

void Fabric::rank_zero_first(const std::function<void()>& work, CallSite site) const {
  for (const bool zeros_turn : {true, false}) {
    const auto failure = share_outcome(*runtime_->mesh.world, {"rank_zero_first", site}, [&] {
      if (is_global_zero() == zeros_turn) work();
    });
    if (failure) std::rethrow_exception(failure);
  }
}

}  // namespace heddle
