#include "data/loader.h"

#include <ATen/ops/from_blob.h>
#include <heddle/error.h>

#include <algorithm>
#include <future>
#include <utility>

#include "base/hash.h"
#include "base/text.h"
#include "compat/generators.h"
#include "compat/operator_tap.h"
#include "device/selection.h"
#include "device/timeline.h"
#include "launch/background_task.h"

namespace heddle::detail {
namespace {

using Order = BatchSource::Order;

template <class Integer>
void take_from_rank_zero(Group& group, std::span<Integer> values) {
  group.broadcast(at::from_blob(values.data(), {static_cast<std::int64_t>(values.size_bytes())}, at::kByte), 0);
}

}  // namespace

Loader::Loader(BatchSource source, const torch::data::DataLoaderOptions& batching, LoaderOptions options,
               LoaderContext context, CallSite site)
    : source_(std::move(source)),
      batching_(batching),
      options_(options),
      context_(std::move(context)),
      uploader_(context_.device, source_.map_tensors),
      site_(site),
      fallback_seed_(options.seed.value_or(default_generator().current_seed())),
      samples_per_epoch_(source_.size.value_or(0)) {
  if (options_.tail == Tail::kAuto) options_.tail = source_.order == Order::kSequential ? Tail::kUneven : Tail::kPad;
  validate();
  if (is_shared() && !is_stream()) {
    static constexpr std::array kOrders = {"shuffled", "sequential", "sampled"};
    const ThreadGate::Collective turn(context_.world->gate());
    context_.world->agree(
        {concat("setup_dataloader of ", samples_per_epoch_, " ", kOrders.at(static_cast<std::size_t>(source_.order)),
                " samples in batches of ", batching_.batch_size, batching_.drop_last ? ", dropping the last" : "",
                options_.tail == Tail::kPad ? "" : ", never padded", options_.seed ? ", with its own seed" : ""),
         site});
    take_from_rank_zero(*context_.world, std::span(&fallback_seed_, 1));
    if (options_.seed) options_.seed = fallback_seed_;
  }
  // Copies of a stream would each deliver all of it.
  const std::size_t workers = source_.copy_for_worker ? batching_.workers : std::min<std::size_t>(batching_.workers, 1);
  for (std::size_t worker = 0; worker < workers; ++worker) {
    worker_fetches_.push_back(worker == 0 ? source_.fetch : source_.copy_for_worker());
  }
}

Loader::~Loader() {
  if (first_order_) context_.order->past.add(*first_order_);
}

void Loader::validate() const {
  const auto refuse = [](const auto&... parts) { throw UsageError(concat("[setup_dataloader] ", parts...)); };
  if (batching_.batch_size == 0 || static_cast<std::int64_t>(batching_.batch_size) < 0) {
    refuse("The batch size must be at least 1.");
  }
  if (is_stream() && ranks() > 1) {
    refuse(
        "A stream cannot be divided by index, so every rank would train on the same samples. Give each rank its own ",
        "part, by fabric.data_rank() and data_size(), and pass {.shard = false}.");
  }
  if (!is_stream() && !source_.size) refuse("The dataset's size() returns no value, so its samples cannot be ordered.");
  if (is_stream() && !source_.size && !source_.restart_stream) {
    refuse(
        "This stream has no size(). Say how long an epoch is: setup_dataloader(dataset, StreamSampler(n), options).");
  }
  const std::size_t per_step = ranks() * batching_.batch_size;
  if (batching_.drop_last && source_.order != Order::kCustom && samples_per_epoch_ > 0 &&
      samples_per_epoch_ < per_step) {
    refuse("drop_last would drop all ", samples_per_epoch_, " samples: a step takes ", per_step, ".");
  }
}

std::uint64_t Loader::seed() const {
  if (options_.seed) return *options_.seed;
  const bool keeps_its_own = seedings_at_seek_ == context_.order->seedings;
  return keeps_its_own ? fallback_seed_ : context_.order->seed.value_or(fallback_seed_);
}

Schedule Loader::schedule_for(std::size_t samples, std::size_t start) const {
  return Schedule({samples, batching_.batch_size, ranks(), batching_.drop_last, options_.tail == Tail::kPad, start});
}

LoaderPosition Loader::position() const {
  LoaderPosition position = position_;
  position.dataset_size = source_.size.value_or(0);
  position.global_batch = ranks() * batching_.batch_size;
  if (!position.under_way) position.seed = seed();
  return position;
}

bool Loader::pads(const LoaderPosition& position) const {
  const std::size_t samples = position.sampled_order.empty() ? position.dataset_size : position.sampled_order.size();
  return options_.tail == Tail::kPad && !batching_.drop_last && position.samples < samples &&
         samples - position.samples < ranks();
}

void Loader::seek(LoaderPosition position) {
  if (open_pass_ != nullptr) open_pass_->close();
  // A loop that builds a loader for each epoch saved the one before this, whose count of epochs is not this one's.
  if (options_.seed && position.seed != *options_.seed && !position.under_way) position.epochs_begun = 0;
  position_ = std::move(position);
  resumes_ = position_.under_way;
  fallback_seed_ = position_.seed;
  seedings_at_seek_ = context_.order->seedings;
  context_.order->epoch = 0;
}

std::size_t Loader::batches_per_epoch() const {
  if (is_stream())
    throw UsageError("[loader] A stream's length is not known in advance. Count its batches as they come.");
  // A sampler may give any number of samples, and tells only by giving them.
  const bool unknown = source_.order == Order::kCustom && !has_drawn_;
  const RandomScope draws(mix(seed(), 0));
  return schedule_for(unknown ? source_.draw_order().size() : samples_per_epoch_).batches_of(rank());
}

std::optional<std::vector<std::int64_t>> Loader::samples_of_last_pass() const {
  if (is_stream()) return std::nullopt;
  std::vector<std::int64_t> samples;
  for (std::size_t step = 0; step < last_share_->handed_out; ++step)
    std::ranges::copy(last_share_->schedule->batch(last_share_->order, step, rank()), std::back_inserter(samples));
  return samples;
}

Extent Loader::extent_of_last_pass() const {
  if (!last_share_->schedule) return {last_share_->first_step};
  return {last_share_->first_step, last_share_->first_step + last_share_->schedule->batches_of(rank())};
}

void Loader::check_for_repeat(std::uint64_t seed, std::uint64_t epoch) {
  // A program that sets a seed again, or loads one, means to repeat itself.
  if (epoch > 0 || options_.seed || seedings_at_seek_ || context_.world->rank() != 0) return;
  first_order_ =
      mix(mix(mix(seed, context_.order->seedings), source_.size.value_or(0)), static_cast<int>(source_.order));
  if (!context_.order->past.is_first_repeat(*first_order_)) return;
  notice(Call{"The loader set up", site_}.text() +
         " is about to repeat the order and the random draws of an earlier one, because every new loader starts at "
         "epoch 0. Keep one loader for all epochs, or give each its own seed: setup_dataloader(dataset, batch_size, "
         "{.seed = epoch}).");
}

std::vector<std::size_t> Loader::order_of(std::uint64_t seed, std::uint64_t epoch) {
  if (source_.order == Order::kSequential) return {};
  if (source_.order == Order::kShuffled) {
    check_for_repeat(seed, epoch);
    return shuffled_order(samples_per_epoch_, seed, epoch);
  }
  std::vector<std::size_t> order;
  if (rank() == 0) {
    // NOLINTNEXTLINE(misc-const-correctness): draws change it through a pointer
    RandomScope draws(mix(seed, epoch));
    order = source_.draw_order();
    if (draws.has_drawn()) check_for_repeat(seed, epoch);
  }
  if (is_shared()) {  // a sampler may have its own source of randomness
    const ThreadGate::Collective turn(context_.world->gate());
    context_.world->agree({"the start of an epoch of the loader set up", site_});
    std::size_t count = order.size();
    take_from_rank_zero(*context_.world, std::span(&count, 1));
    order.resize(count);
    take_from_rank_zero(*context_.world, std::span(order));
  }
  return order;
}

Pass::Pass(std::shared_ptr<Loader> loader) : loader_(std::move(loader)) {
  refuse_if_recorded("reads from a loader");
  if (loader_->timed_out_) {
    throw UsageError("[loader] This loader timed out, and a worker may still be in its dataset.");
  }
  if (loader_->open_pass_ != nullptr) loader_->open_pass_->close();
  LoaderPosition& position = loader_->position_;
  if (!std::exchange(loader_->resumes_, false)) {
    position = {.seed = loader_->seed(), .epochs_begun = position.epochs_begun + 1, .under_way = true};
  }
  epoch_ = position.epochs_begun - 1;
  share_->first_step = position.batches;
  draw_seed_ = mix(mix(~position.seed, epoch_), loader_->context_.group->rank());
  if (!loader_->is_stream()) {
    loader_->last_share_ = share_;  // frees the last epoch's order before the next is made
    share_->order = position.sampled_order.empty() ? loader_->order_of(position.seed, epoch_) : position.sampled_order;
    if (loader_->source_.order == Order::kCustom) {
      position.sampled_order = share_->order;
      loader_->samples_per_epoch_ = share_->order.size();
    }
    loader_->has_drawn_ = true;
    share_->schedule = loader_->schedule_for(loader_->samples_per_epoch_, position.samples);
  } else if (loader_->source_.restart_stream) {
    loader_->source_.restart_stream();
    skip_in_stream();
  }
  if (const std::size_t workers = loader_->worker_fetches_.size(); workers > 0) {
    prefetcher_.reset(new Prefetcher(
        [this](std::size_t worker, std::size_t step) {
          adopt_device(loader_->context_.device);
          return produce(loader_->worker_fetches_[worker], step);
        },
        workers, std::max<std::size_t>(loader_->batching_.max_jobs, 1)));
  }
  loader_->last_share_ = share_;
  loader_->open_pass_ = this;
}

void Pass::skip_in_stream() const {
  for (std::size_t step = 0; step < share_->first_step; ++step) {
    const RandomScope draws(mix(draw_seed_, step));
    if (loader_->can_find_its_place()) {
      if (!read_stream(loader_->source_.fetch, step)) return;
    } else {
      loader_->source_.next_in_stream(loader_->batching_.batch_size);
    }
  }
}

Pass::~Pass() { close(); }

void Pass::close() {
  prefetcher_.reset();
  if (loader_->open_pass_ == this) loader_->open_pass_ = nullptr;
}

AnyBatch Pass::next() {
  refuse_if_recorded("reads from a loader");
  if (loader_->open_pass_ != this) {
    throw UsageError(
        "[loader] This pass has ended, or another over the same loader began, or a load moved it. Nested loops need "
        "two loaders, and after a load the loop must start again.");
  }
  if (loader_->ranks() > 1 && loader_->source_.order == Order::kShuffled) loader_->context_.order->epoch = epoch_;
  try {
    AnyBatch batch = loader_->uploader_.finish(prefetcher_ ? take_prefetched()
                                                           : produce(loader_->source_.fetch, share_->handed_out));
    LoaderPosition& position = loader_->position_;
    if (batch) {
      position.batches = share_->first_step + ++share_->handed_out;
      if (share_->schedule) position.samples = share_->schedule->start_of(share_->handed_out);
      return batch;
    }
    position = {.epochs_begun = position.epochs_begun};
    close();
    const bool uneven =
        share_->schedule && share_->schedule->batches_of(0) != share_->schedule->batches_of(loader_->ranks() - 1);
    if (uneven && loader_->context_.waits_at_uneven_end) {
      const ThreadGate::Collective turn(loader_->context_.world->gate());
      loader_->context_.world->agree({"the end of an epoch of the loader set up", loader_->site_});
    }
    return nullptr;
  } catch (...) {
    close();
    throw;
  }
}

AnyBatch Pass::take_prefetched() {
  const auto timeout = loader_->batching_.timeout;
  if (auto batch = prefetcher_->next(timeout)) return std::move(*batch);
  // The stuck worker may never return, so another thread waits for it.
  loader_->timed_out_ = true;
  std::promise<void> done;
  if (const auto& tasks = loader_->context_.world->context().tasks) tasks->add_straggler(done.get_future());
  std::thread([pass = shared_from_this(), stuck = std::move(prefetcher_), done = std::move(done)]() mutable {
    adopt_device(pass->loader_->context_.device);
    stuck.reset();
    pass.reset();
    done.set_value();
  }).detach();
  throw Error(concat("[loader] The dataset did not deliver batch ", share_->handed_out, " within ", timeout->count(),
                     " ms (the loader's timeout)."));
}

AnyBatch Pass::produce(const BatchSource::Fetch& fetch, std::size_t step) const {
  const RandomScope draws(mix(draw_seed_, share_->first_step + step));
  if (!share_->schedule) return loader_->uploader_.start(read_stream(fetch, share_->first_step + step));
  if (step >= share_->schedule->batches_of(loader_->rank())) return nullptr;
  return loader_->uploader_.start(fetch({.indices = share_->schedule->batch(share_->order, step, loader_->rank())}));
}

AnyBatch Pass::read_stream(const BatchSource::Fetch& fetch, std::size_t step) const {
  const BatchSource& source = loader_->source_;
  const std::size_t wanted = loader_->batching_.batch_size;
  std::size_t count = wanted;
  if (source.next_in_stream) {
    count = source.next_in_stream(wanted);
  } else if (source.size) {
    count = std::min(wanted, *source.size - std::min(*source.size, step * wanted));
  }
  if (count == 0 || (count < wanted && loader_->batching_.drop_last)) return nullptr;
  return fetch({.indices = {}, .count = count});
}

std::shared_ptr<Pass> begin_pass(const std::shared_ptr<Loader>& loader) {
  const TimedPhase timed(loader->timeline(), Phase::kData);
  return std::make_shared<Pass>(loader);
}

AnyBatch next_batch(Pass& pass) {
  const TimedPhase timed(pass.loader().timeline(), Phase::kData);
  return pass.next();
}

Extent extent_of_pass(const Loader& loader) { return loader.extent_of_last_pass(); }

std::size_t batches_per_epoch(const Loader& loader) { return loader.batches_per_epoch(); }

}  // namespace heddle::detail
