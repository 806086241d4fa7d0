#include "parallel/sharding/sharded_gradients.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>
#include <heddle/error.h>

#include <algorithm>
#include <vector>

#include "device/stream.h"
#include "parallel/sharding/marked_storage.h"

namespace heddle {
namespace {

constexpr const char* kNoValues =
    "[gradient] This strategy shards gradients, so no rank can read or change a whole .grad(). Use "
    "fabric.clip_gradients(optimizer, ...) to clip them or to get their norm, and fabric.backward(loss) to add to "
    "them.";

class ShardedGradients final : public GradientStore, MarkedStorage {
 public:
  ShardedGradients(Bucket& bucket, double scale, c10::Device home)
      : MarkedStorage(bucket.elements(), bucket.options(), kNoValues), bucket_(bucket), scale_(scale), home_(home) {
    for (const Parameter& parameter : bucket.parameters()) entries_.push_back({tensor(parameter)});
  }

  ~ShardedGradients() override {
    for (Parameter& parameter : bucket_.parameters()) {
      if (has_token(parameter)) parameter.tensor.mutable_grad().reset();
    }
  }

  void begin() override {
    shard_is_stale_ = std::ranges::none_of(bucket_.parameters(), [&](const Parameter& p) { return has_token(p); });
    for (Parameter& parameter : bucket_.parameters()) {
      entry_of(parameter).had_gradient = has_token(parameter);
      if (has_token(parameter)) {
        parameter.tensor.mutable_grad().reset();  // or autograd would add to it
      } else if (!shard_is_stale_) {
        bucket_.piece(shard_, parameter).zero_();
      }
    }
  }

  void take(Parameter& parameter, const at::Tensor& gradient) override {
    Entry& entry = entry_of(parameter);
    const at::Tensor window = window_of(parameter);
    if (!entry.in_flat && !gradient.is_sparse()) {
      copy_scaled(window, gradient, scale_);
    } else {
      (entry.in_flat ? window : window.zero_()).add_(gradient, scale_);
    }
    entry.in_flat = entry.arrived = true;
  }

  [[nodiscard]] bool has_gradient(const Parameter& parameter) const override {
    return entries_[bucket_.index_of(parameter)].arrived;
  }

  [[nodiscard]] Parcel pack() override {
    const auto make_shard = [&] { return at::empty({bucket_.shard_elements()}, bucket_.options().device(home_)); };
    if (!shard_.defined()) shard_ = make_shard();
    for (Parameter& parameter : bucket_.parameters()) {
      if (!entry_of(parameter).in_flat) window_of(parameter).zero_();
    }
    return {flat_, shard_is_stale_ ? shard_ : make_shard()};
  }

  void unpack(const Parcel& averaged) override {
    for (Entry& entry : entries_) entry.in_flat = false;
    if (has_streams(flat_.device())) inputs_in_use_.push_back(flat_);
    flat_.reset();
    if (!std::exchange(shard_is_stale_, false)) shard_.add_(averaged.own);
    reduced_ = true;
  }

  [[nodiscard]] PackZeros packer_of_zeros() const override {
    return [elements = bucket_.elements(), own = bucket_.shard_elements(), options = bucket_.options(), home = home_] {
      return Parcel{at::zeros({elements}, options), at::empty({own}, options.device(home))};
    };
  }

  void add_average(const at::Tensor& average) override {
    if (!shard_.defined()) {
      shard_ = average;
    } else if (shard_is_stale_) {
      shard_.copy_(average);
    } else {
      shard_.add_(average);
    }
    shard_is_stale_ = false;
    reduced_ = true;
  }

  void release_input() override { inputs_in_use_.clear(); }

  void finish(std::span<const std::int32_t> has_gradient_anywhere) override {
    for (std::size_t index = 0; index < entries_.size(); ++index) {
      Entry& entry = entries_[index];
      const bool grew = reduced_ && !has_gradient_anywhere.empty() && has_gradient_anywhere[index] != 0;
      if (entry.had_gradient || grew) bucket_.parameters()[index].tensor.mutable_grad() = entry.token;
      entry = {.token = entry.token, .zeroed = entry.zeroed && !grew};
    }
    flat_.reset();
    release_input();
    keep_for_current_stream(shard_);
    reduced_ = false;
  }

  [[nodiscard]] at::Tensor own_part(const Parameter& parameter) const override {
    if (has_token(parameter)) return bucket_.piece(shard_, parameter);
    return bucket_.own_part(parameter.tensor.grad(), parameter);  // the program assigned it
  }

  [[nodiscard]] std::optional<bool> was_zeroed(const Parameter& parameter) const override {
    return has_token(parameter) ? std::optional(entries_[bucket_.index_of(parameter)].zeroed) : std::nullopt;
  }

 private:
  struct Entry {
    at::Tensor token;
    bool zeroed = false;
    bool had_gradient = false;
    bool arrived = false;
    bool in_flat = false;
  };

  void begin_use(const at::Tensor& /*tensor*/, bool /*writes*/) override { throw UsageError(kNoValues); }

  bool zero(const at::Tensor& token) override {
    const auto parameters = bucket_.parameters();
    const auto owner = std::ranges::find_if(parameters, [&](const Parameter& p) { return is_token_of(p, token); });
    if (owner == parameters.end()) return false;
    bucket_.piece(shard_, *owner).zero_();
    entry_of(*owner).zeroed = true;
    return true;
  }

  Entry& entry_of(const Parameter& parameter) { return entries_[bucket_.index_of(parameter)]; }

  /// Not by identity: `Module::zero_grad` replaces a gradient by its `detach()`.
  [[nodiscard]] bool is_token_of(const Parameter& parameter, const at::Tensor& tensor) const {
    return tensor.defined() && holds(tensor) && tensor.storage_offset() == parameter.offset &&
           tensor.sizes() == c10::IntArrayRef(parameter.sizes);
  }
  [[nodiscard]] bool has_token(const Parameter& parameter) const {
    return is_token_of(parameter, parameter.tensor.grad());
  }

  at::Tensor window_of(const Parameter& parameter) {
    // The padding stays uninitialised: it is averaged, but no piece includes it.
    if (!flat_.defined()) flat_ = at::empty({bucket_.elements()}, bucket_.options());
    return Bucket::window(flat_, parameter);
  }

  Bucket& bucket_;
  double scale_;
  c10::Device home_;
  std::vector<Entry> entries_;
  at::Tensor flat_;
  std::vector<at::Tensor> inputs_in_use_;
  at::Tensor shard_;
  bool shard_is_stale_ = true;
  bool reduced_ = false;
};

}  // namespace

std::unique_ptr<GradientStore> make_sharded_gradients(Bucket& bucket, double scale, c10::Device home) {
  return std::make_unique<ShardedGradients>(bucket, scale, home);
}

}  // namespace heddle
