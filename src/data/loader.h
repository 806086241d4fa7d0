#pragma once

#include <heddle/call_site.h>
#include <heddle/data_loader.h>
#include <heddle/progress.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "comm/group.h"
#include "data/batch_uploader.h"
#include "data/data_order.h"
#include "data/prefetcher.h"
#include "data/schedule.h"
#include "os/owning_process.h"

namespace heddle::detail {

/// What a loader needs of its job.
struct LoaderContext {
  std::shared_ptr<Group> world;
  /// The ranks that take different data.
  std::shared_ptr<Group> group;
  /// A rank that is a batch short must stay until the others have finished, as they need its shards.
  bool waits_at_uneven_end;
  std::shared_ptr<DataOrder> order;
  c10::Device device;
};

/// How far a loader has come, in batches handed out, not in those prefetched.
struct LoaderPosition {
  std::uint64_t dataset_size = 0;
  std::uint64_t global_batch = 0;
  std::uint64_t seed = 0;
  std::uint64_t epochs_begun = 0;
  /// The last epoch begun has not been seen to end. The rest describes that epoch.
  bool under_way = false;
  std::uint64_t batches = 0;
  std::uint64_t samples = 0;
  /// Only a sampler's order is kept, as it may have its own source of randomness.
  std::vector<std::size_t> sampled_order = {};
};

/// The compiled half of `DataLoader<Batch>`.
class Loader {
 public:
  Loader(BatchSource source, const torch::data::DataLoaderOptions& batching, LoaderOptions options,
         LoaderContext context, CallSite site);
  ~Loader();
  Loader(const Loader&) = delete;
  Loader& operator=(const Loader&) = delete;

  [[nodiscard]] std::size_t batches_per_epoch() const;

  [[nodiscard]] LoaderPosition position() const;
  /// Ends any open pass. The next one finishes the epoch that was under way, if one was.
  void seek(LoaderPosition position);
  /// Whether what is left of an epoch is too little for one step of all ranks, and would be padded.
  [[nodiscard]] bool pads(const LoaderPosition& position) const;
  /// Whether `seek` can bring its data to the middle of an epoch.
  [[nodiscard]] bool can_find_its_place() const {
    return !is_stream() || (source_.restart_stream && !source_.next_in_stream);
  }

  [[nodiscard]] Timeline* timeline() const { return context_.world->context().timeline.get(); }
  [[nodiscard]] bool is_sharded() const { return options_.shard; }
  /// The indices that this rank has been handed since its last pass began, in that order. Empty for a stream.
  [[nodiscard]] std::optional<std::vector<std::int64_t>> samples_of_last_pass() const;
  [[nodiscard]] Extent extent_of_last_pass() const;

 private:
  friend class Pass;

  /// A pass's share of an epoch.
  struct EpochShare {
    std::vector<std::size_t> order;    // empty if the samples come in sequence
    std::optional<Schedule> schedule;  // empty for a stream
    std::size_t first_step = 0;        // above 0 in a resumed epoch; `handed_out` counts from it
    std::size_t handed_out = 0;
  };

  [[nodiscard]] bool is_stream() const { return source_.order == BatchSource::Order::kStream; }
  [[nodiscard]] bool is_shared() const { return options_.shard && context_.world->size() > 1; }
  [[nodiscard]] std::size_t ranks() const { return options_.shard ? context_.group->size() : 1; }
  [[nodiscard]] std::size_t rank() const { return options_.shard ? context_.group->rank() : 0; }
  [[nodiscard]] std::uint64_t seed() const;
  [[nodiscard]] Schedule schedule_for(std::size_t samples, std::size_t start = 0) const;
  [[nodiscard]] std::vector<std::size_t> order_of(std::uint64_t seed, std::uint64_t epoch);
  /// Warns if a first epoch with a random order is that of an earlier loader.
  void check_for_repeat(std::uint64_t seed, std::uint64_t epoch);
  void validate() const;

  BatchSource source_;
  torch::data::FullDataLoaderOptions batching_;
  LoaderOptions options_;
  LoaderContext context_;
  BatchUploader uploader_;
  CallSite site_;
  std::uint64_t fallback_seed_;
  std::vector<BatchSource::Fetch> worker_fetches_;
  std::size_t samples_per_epoch_;
  LoaderPosition position_;
  bool resumes_ = false;
  bool has_drawn_ = false;                         // whether `samples_per_epoch_` comes from an epoch's order
  std::optional<std::uint64_t> seedings_at_seek_;  // the loaded seed holds until the job is seeded again
  std::shared_ptr<const EpochShare> last_share_ = std::make_shared<EpochShare>();
  std::optional<std::uint64_t> first_order_;  // for `PastOrders`
  Pass* open_pass_ = nullptr;
  bool timed_out_ = false;
};

/// One epoch of a loader.
class Pass : public std::enable_shared_from_this<Pass> {
 public:
  explicit Pass(std::shared_ptr<Loader> loader);
  ~Pass();
  Pass(const Pass&) = delete;
  Pass& operator=(const Pass&) = delete;

  [[nodiscard]] const Loader& loader() const { return *loader_; }
  /// Null at the end.
  AnyBatch next();

 private:
  friend class Loader;

  [[nodiscard]] AnyBatch produce(const BatchSource::Fetch& fetch, std::size_t step) const;
  [[nodiscard]] AnyBatch read_stream(const BatchSource::Fetch& fetch, std::size_t step) const;
  AnyBatch take_prefetched();
  void skip_in_stream() const;
  void close();

  std::shared_ptr<Loader> loader_;
  std::uint64_t epoch_ = 0;
  std::uint64_t draw_seed_ = 0;
  std::shared_ptr<Loader::EpochShare> share_ = std::make_shared<Loader::EpochShare>();
  std::unique_ptr<Prefetcher, DeleteUnlessForked> prefetcher_;
};

}  // namespace heddle::detail
