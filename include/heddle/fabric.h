#pragma once

#include <heddle/autocast.h>
#include <heddle/call_site.h>
#include <heddle/checkpoint.h>
#include <heddle/compiled.h>
#include <heddle/data_loader.h>
#include <heddle/deepspeed.h>
#include <heddle/detail/export_call.h>
#include <heddle/detail/leaves.h>
#include <heddle/detail/model_pointer.h>
#include <heddle/logger.h>
#include <heddle/memory.h>
#include <heddle/module.h>
#include <heddle/optimizer.h>
#include <heddle/options.h>
#include <heddle/progress.h>
#include <heddle/reduce.h>
#include <heddle/state.h>

#include <concepts>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <iosfwd>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

namespace heddle {

struct BackwardOptions {
  /// Off only accumulates: the next synced backward reduces the sum. Sharded gradients are still sent.
  bool sync = true;
  bool retain_graph = false;
};

/// One rank's view of the job. A handle: copies share the job, and destroying one neither waits nor exits.
///
/// A call marked collective must be made by every rank, in the same order, from one thread at a time. Ranks that
/// disagree get a `CommunicationError` that says what each called.
class Fabric {
 public:
  [[nodiscard]] torch::Device device() const;
  [[nodiscard]] Strategy strategy() const;
  [[nodiscard]] Precision precision() const;
  [[nodiscard]] int global_rank() const;
  [[nodiscard]] int local_rank() const;
  [[nodiscard]] int node_rank() const;
  [[nodiscard]] int world_size() const;
  [[nodiscard]] bool is_global_zero() const;
  /// Which share of the data this rank takes, of how many. The same as the global ones without tensor parallelism.
  [[nodiscard]] int data_rank() const;
  [[nodiscard]] int data_size() const;
  /// What `Options::deepspeed_config` leaves to the loop; empty without that file.
  [[nodiscard]] const DeepSpeedConfig& deepspeed() const;

  /// This rank's memory on its device. It does not wait for the device.
  [[nodiscard]] Memory memory() const;
  void reset_peak_memory() const;

  /// `std::cout` on rank 0, and a sink elsewhere.
  [[nodiscard]] std::ostream& out() const;

  /// Seeds LibTorch with a different stream on each data rank (rank 0 gets `seed` itself), and every loader's order
  /// with rank 0's seed. Collective.
  void seed(std::uint64_t seed, CallSite site = CallSite::current());

  /// Moves and casts a model, checks that all ranks built the same one, and gives them rank 0's values. Collective.
  /// Takes a holder, a smart pointer, or a `torch::nn::Module` subclass as an rvalue.
  template <detail::Model M>
  [[nodiscard]] auto setup(M&& model, const ModuleOptions& options = {}, CallSite site = CallSite::current()) {
    auto impl = detail::model_pointer(std::forward<M>(model));
    setup_model([&] { return impl; }, /*builds=*/false, options, site);
    return Module<typename decltype(impl)::element_type>(std::move(impl), runtime_);
  }

  /// Sets up the model that `build` returns, with the values that it would give on rank 0. Under fsdp no rank ever
  /// holds all of it, so `build` must do the same on every rank.
  template <detail::ModelBuilder Build>
  [[nodiscard]] auto setup(Build&& build, const ModuleOptions& options = {}, CallSite site = CallSite::current()) {
    decltype(detail::model_pointer(build())) impl;
    setup_model([&] { return impl = detail::model_pointer(build()); }, /*builds=*/true, options, site);
    return Module<typename decltype(impl)::element_type>(std::move(impl), runtime_);
  }

  /// Runs `work` while this rank has the model's full parameters, to read, write, save or load them, or to evaluate
  /// alone. Afterwards every rank has rank 0's values. Collective; if `work` throws on any rank, all throw.
  template <class Impl>
  void with_full_parameters(const Module<Impl>& model, const std::function<void()>& work,
                            CallSite site = CallSite::current()) {
    run_with_full_parameters(*model.unwrap(), work, site);
  }

  /// Takes over an optimizer whose parameters belong to models that are already set up.
  template <class O>
    requires std::derived_from<std::remove_cvref_t<O>, torch::optim::Optimizer>
  [[nodiscard]] auto setup(O&& optimizer, OptimizerOptions options = {}) {
    static_assert(!detail::kIsInstance<std::remove_cvref_t<O>, Optimizer>, "This optimizer is already set up.");
    static_assert(!std::is_lvalue_reference_v<O>,
                  "setup takes the optimizer over: write auto optimizer = fabric.setup(std::move(plain_optimizer)).");
    static_assert(!std::is_final_v<std::remove_cvref_t<O>> && std::is_move_constructible_v<std::remove_cvref_t<O>>,
                  "Heddle derives from the optimizer and moves it: it must be movable (a declared destructor needs a "
                  "defaulted move constructor beside it), and not final.");
    return Optimizer<O>(std::forward<O>(optimizer), runtime_, options);
  }

  /// Takes the arguments of `torch::data::make_data_loader`. The batch size is per rank. Collective, if sharded.
  template <class Sampler = torch::data::samplers::RandomSampler, class Dataset>
  [[nodiscard]] auto setup_dataloader(Dataset dataset, const torch::data::DataLoaderOptions& batching = {},
                                      LoaderOptions options = {}, CallSite site = CallSite::current()) {
    detail::BatchSource source = detail::make_source(std::move(dataset));
    if constexpr (!detail::kIsStream<Dataset> && detail::kIsSequential<Sampler>) {
      source.order = detail::BatchSource::Order::kSequential;
    } else if constexpr (!detail::kIsStream<Dataset> && !detail::kShuffles<Sampler>) {
      if (source.size) detail::use_sampler(source, Sampler(*source.size), batching.batch_size());
    }
    return DataLoader<detail::BatchOf<Dataset>>(make_loader(std::move(source), batching, options, site));
  }

  /// The same, in the order that a sampler object gives on rank 0. Starting an epoch is then collective too.
  template <class Dataset, class Sampler>
    requires requires { typename Sampler::BatchRequestType; }
  [[nodiscard]] auto setup_dataloader(Dataset dataset, Sampler sampler, const torch::data::DataLoaderOptions& batching,
                                      LoaderOptions options = {}, CallSite site = CallSite::current()) {
    static_assert(!std::derived_from<Sampler, torch::data::samplers::DistributedSampler<>>,
                  "Heddle divides the data itself: drop the distributed sampler, or name it as the template argument.");
    detail::BatchSource source = detail::make_source(std::move(dataset));
    detail::use_sampler(source, std::move(sampler), batching.batch_size());
    if constexpr (detail::kIsSequential<Sampler>) {
      if (options.tail == Tail::kAuto) options.tail = Tail::kUneven;
    }
    return DataLoader<detail::BatchOf<Dataset>>(make_loader(std::move(source), batching, options, site));
  }

  /// Replaces `loss.backward()`. Collective, if synced: gradients are then averages over the ranks, free of any loss
  /// scale, and buffers are rank 0's. A loss that is not finite on some rank then throws on all, by default.
  void backward(const torch::Tensor& loss, BackwardOptions options = {}, CallSite site = CallSite::current());

  /// Clips the gradients of the optimizer's parameters. Returns their norm before clipping, over all shards.
  torch::Tensor clip_gradients(torch::optim::Optimizer& optimizer, const ClipOptions& options,
                               CallSite site = CallSite::current());

  /// The 2-norm of each parameter's whole gradient, by name, for those that have one. Collective.
  template <detail::Model M>
  [[nodiscard]] torch::OrderedDict<std::string, torch::Tensor> gradient_norms(
      const M& model, CallSite site = CallSite::current()) const {
    return gradient_norms_of(detail::module_of(model), site);
  }

  /// Returns a callable that records `function`'s operators into a plan, and then runs that in its place. Arguments
  /// and the result must be tensor trees. Numbers and branches that it captures are fixed, so pass what changes.
  template <class Function>
  [[nodiscard]] Compiled<Function> compile(Function function, CompileOptions options = {},
                                           CallSite site = CallSite::current()) const {
    return {std::move(function), runtime_, options, site};
  }

  /// Extends the job's autocast to code outside a model, for the guard's lifetime.
  AutocastGuard autocast() const;

  /// Moves every tensor in a tensor tree to `device()`.
  template <class T>
  [[nodiscard]] T to_device(T tree) const {
    return detail::map_tensors(std::move(tree), [to = device()](const auto& t) { return detail::move_to(t, to); });
  }

  /// The mean of `values` wherever `mask` is non-zero, over all ranks, in value and gradient; 0 if that is nowhere.
  /// `mask` must broadcast to `values`. Collective.
  [[nodiscard]] torch::Tensor masked_mean(const torch::Tensor& values, const torch::Tensor& mask,
                                          CallSite site = CallSite::current()) const;

  /// Combines every tensor and number in a tensor tree across the ranks. Collective, from the same call site.
  /// Returns a new value without a gradient; `value` is unchanged.
  template <class T>
  [[nodiscard]] T all_reduce(const T& value, Reduce op, CallSite site = CallSite::current()) const {
    return detail::change_leaves(value, [&](detail::Leaves& leaves) { all_reduce_leaves(leaves, op, site); });
  }

  /// Returns rank `source`'s value of a tensor tree. Collective. Only strings may differ in size between ranks.
  template <class T>
  [[nodiscard]] T broadcast(const T& value, int source = 0, CallSite site = CallSite::current()) const {
    return detail::change_leaves(value, [&](detail::Leaves& leaves) { broadcast_leaves(leaves, source, site); });
  }
  [[nodiscard]] std::string broadcast(const char* text, int source = 0, CallSite site = CallSite::current()) const;

  /// Stacks the ranks' tensors as `[world_size, ...]`, without a gradient. Collective, from the same call site.
  [[nodiscard]] torch::Tensor all_gather(const torch::Tensor& tensor, CallSite site = CallSite::current()) const;

  /// Joins the data ranks' tensors along dimension 0, whose sizes may differ. A loss that every rank computes on the
  /// result gives the gradient of one process. Collective, from the same call site, and again in backward.
  [[nodiscard]] torch::Tensor all_gather_rows(const torch::Tensor& rows, CallSite site = CallSite::current()) const;

  /// Joins what the ranks made of their batches in the loader's last pass, one row for each sample, and returns the
  /// rows in the dataset's order, each once, without a gradient. Collective, if the loader is sharded.
  template <class Batch>
  [[nodiscard]] torch::Tensor gather_in_order(const DataLoader<Batch>& loader, const std::vector<torch::Tensor>& rows,
                                              CallSite site = CallSite::current()) const {
    return gather_rows(detail::LoaderAccess::of(loader), rows, site);
  }

  /// Waits for every rank. Collective.
  void barrier(CallSite site = CallSite::current()) const;

  /// Runs `work` on rank 0, then on the other ranks, then waits for all. Collective, so `work` must not be.
  void rank_zero_first(const std::function<void()>& work, CallSite site = CallSite::current()) const;

  /// Turns true, on all ranks at the same call, once any has had `request_stop`, SIGTERM, SIGUSR1 or Ctrl-C.
  /// Collective. Those signals are caught from the first call until the job ends, except by ranks that are threads. A
  /// second Ctrl-C always ends the program.
  [[nodiscard]] bool should_stop(CallSite site = CallSite::current());
  /// Turns `should_stop` true for this job. Any thread may call it, on any rank's `Fabric`, and so may a signal
  /// handler.
  void request_stop() const noexcept;

  /// For `for (auto& batch : fabric.progress(loader))`, or any other range. Rank 0 shows on stderr the count, the rate,
  /// the time left and what has been logged meanwhile: as a bar on a terminal, and as a line now and then elsewhere.
  template <class Range>
  [[nodiscard]] Progress<Range> progress(Range&& range, std::string label = {}) const {
    return Progress<Range>(std::forward<Range>(range), std::move(label), runtime_);
  }

  /// Gives a logger all that rank 0 logs from now on, and the hyperparameters so far.
  void add_logger(std::shared_ptr<Logger> logger);
  /// Hands rank 0's value to the loggers and the progress bar. It waits neither for them nor for a device with streams.
  /// `step` defaults to the number of synced backward passes, which a checkpoint keeps.
  void log(const std::string& name, const Metric& value, std::optional<std::int64_t> step = {}) const;
  /// The same for several values, as one row.
  void log_dict(const std::map<std::string, Metric>& metrics, std::optional<std::int64_t> step = {}) const;
  /// Hands rank 0's image to the loggers: `[H, W]`, `[C, H, W]`, or a batch `[N, C, H, W]` that is laid out as a grid.
  /// It has 1, 3 or 4 channels, of bytes, bools, or floats from 0 to 1. Unlike `log`, it waits for the device.
  void log_image(const std::string& name, const torch::Tensor& image, std::optional<std::int64_t> step = {}) const;
  /// The same for the distribution of a tensor's values.
  void log_histogram(const std::string& name, const torch::Tensor& values, std::optional<std::int64_t> step = {}) const;
  /// The same for text, which is shown as it is.
  void log_text(const std::string& name, const std::string& text, std::optional<std::int64_t> step = {}) const;
  /// Adds to the run's settings, or replaces those of the same names.
  void log_hyperparams(const std::map<std::string, Hyperparam>& values) const;

  /// Writes `state`, the random generators and the loss scale to the folder `path`, which at every instant holds its
  /// old checkpoint or the new one, whole. Collective; if it fails on any rank, all throw a `CheckpointError`.
  void save(const std::filesystem::path& path, const State& state, SaveOptions options = {},
            CallSite site = CallSite::current());
  /// Waits for a save in the background, if there is one, and throws its error.
  void finish_saving();

  /// Restores what `save` wrote, under whatever strategy and number of ranks. Collective. It verifies the files and
  /// checks every key first, so that it throws a `CheckpointError` on all ranks before it changes anything.
  Mismatches load(const std::filesystem::path& path, const State& state, LoadOptions options = {},
                  CallSite site = CallSite::current());

  /// The undamaged checkpoint in `folder` that was saved last, if any. Warns of each that it passes over
  /// because it is damaged or cannot be opened. Collective.
  [[nodiscard]] std::optional<std::filesystem::path> newest_checkpoint(const std::filesystem::path& folder,
                                                                       CallSite site = CallSite::current());

  /// Writes a model's parameters and buffers to one .safetensors or .pt file that Python reads. Collective.
  template <detail::Model M>
  void save_weights(const std::filesystem::path& path, const M& model, const SaveWeightsOptions& options = {},
                    CallSite site = CallSite::current()) {
    save_weights_of(path, detail::module_of(model), options, site);
  }
  template <detail::Model M, std::convertible_to<CallSite> Site = CallSite>
  void save_weights(const std::filesystem::path& path, const M& model, const Site& site) {
    save_weights(path, model, {}, site);
  }

  /// Writes the model as a .pt2 file for Python's `torch.export.load`: its weights, and what `forward` does in its
  /// current mode with arguments of these shapes. `Result` is as for `forward`. Collective.
  template <class Result = void, class Impl, class... Args>
  void export_model(const detail::PathAndSite& path, const Module<Impl>& model, const Args&... args) {
    export_to(path, detail::export_call<Result>(*model.unwrap(), std::tuple<Args...>(args...)));
  }

  /// Reads them from safetensors, a Hugging Face index or folder, a file of `torch.save`, or a checkpoint. Collective.
  template <detail::Model M>
  Mismatches load_weights(const std::filesystem::path& path, const M& model, const WeightsOptions& options = {},
                          CallSite site = CallSite::current()) {
    return load_weights_of(path, detail::module_of(model), options, site);
  }

  /// Copies parameters and buffers by name, as into a target network. Collective, if either is sharded or divided.
  template <detail::Model From, detail::Model To>
  void copy_weights(const From& from, const To& to, CallSite site = CallSite::current()) {
    copy_weights_of(detail::module_of(from), detail::module_of(to), site);
  }

  /// Moves the parameters and floating-point buffers of `to` by `fraction` of the way to `from`'s, as an EMA or Polyak
  /// averaging does, and copies other buffers. Collective as `copy_weights` is. Models sharded alike gather nothing.
  template <detail::Model From, detail::Model To>
  void blend_weights(const From& from, const To& to, double fraction, CallSite site = CallSite::current()) {
    blend_weights_of(detail::module_of(from), detail::module_of(to), fraction, site);
  }

 private:
  friend struct detail::Runtime;

  explicit Fabric(std::shared_ptr<detail::Runtime> runtime);

  void setup_model(const std::function<std::shared_ptr<torch::nn::Module>()>& get_model, bool builds,
                   const ModuleOptions& options, CallSite site);
  void run_with_full_parameters(const torch::nn::Module& model, const std::function<void()>& work, CallSite site);
  std::shared_ptr<detail::Loader> make_loader(detail::BatchSource source,
                                              const torch::data::DataLoaderOptions& batching, LoaderOptions options,
                                              CallSite site);
  void save_weights_of(const std::filesystem::path& path, const torch::nn::Module* model,
                       const SaveWeightsOptions& options, CallSite site);
  void export_to(const detail::PathAndSite& path, const detail::ExportCall& call);
  Mismatches load_weights_of(const std::filesystem::path& path, const torch::nn::Module* model,
                             const WeightsOptions& options, CallSite site);
  void copy_weights_of(const torch::nn::Module* from, const torch::nn::Module* to, CallSite site);
  void blend_weights_of(const torch::nn::Module* from, const torch::nn::Module* to, double fraction, CallSite site);
  [[nodiscard]] torch::OrderedDict<std::string, torch::Tensor> gradient_norms_of(const torch::nn::Module* model,
                                                                                 CallSite site) const;
  [[nodiscard]] torch::Tensor gather_rows(const detail::Loader& loader, const std::vector<torch::Tensor>& rows,
                                          CallSite site) const;
  void all_reduce_leaves(detail::Leaves& leaves, Reduce op, CallSite site) const;
  void broadcast_leaves(detail::Leaves& leaves, int source, CallSite site) const;

  std::shared_ptr<detail::Runtime> runtime_;
};

/// Starts the job's other local ranks, each running this program from the top with the same arguments, and returns
/// once all have got here. The calling process is the host's first rank, and its exit status is the job's.
/// Under torchrun, srun or mpirun it starts nothing, and joins the processes that they started.
[[nodiscard]] Fabric launch(Options options = {});

namespace detail {

using RankFunction = std::function<void(Fabric& fabric, int rank)>;
void launch_threads(Options options, const RankFunction& function);

}  // namespace detail

/// Calls `function` once for each rank, each on a new thread of this process, and returns rank 0's result when all have
/// finished. The ranks share `function` and what it captures. If one throws, the others get a `CommunicationError`, and
/// this rethrows the first cause. It starts no process and installs no handler, and any thread may call it at any time.
template <std::invocable<Fabric&> Function>
auto launch(Options options, Function&& function) {
  using Result = std::decay_t<std::invoke_result_t<Function&, Fabric&>>;
  if constexpr (std::is_void_v<Result>) {
    detail::launch_threads(std::move(options), [&](Fabric& fabric, int /*rank*/) { std::invoke(function, fabric); });
  } else {
    std::optional<Result> result;
    detail::launch_threads(std::move(options), [&](Fabric& fabric, int rank) {
      Result own = std::invoke(function, fabric);
      if (rank == 0) result.emplace(std::move(own));
    });
    return Result(std::move(*result));
  }
}

}  // namespace heddle
