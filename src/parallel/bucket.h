#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "comm/messages.h"
#include "comm/parcel.h"
#include "parallel/parameter.h"

namespace heddle {

/// Where a bucket's gradients are kept, and how the ranks average them.
///
/// A reduced backward pass calls `begin`, `take` for each gradient, perhaps `pack` and `unpack` around a transfer, and
/// `finish`. During a transfer, which may be on another thread, it calls nothing else. It may `take` and send again.
class GradientStore {
 public:
  /// Makes what `pack` would if this rank's gradients were zeros.
  using PackZeros = std::function<Parcel()>;

  virtual ~GradientStore() = default;

  virtual void begin() = 0;
  /// Whether sparse gradients stay in `.grad()`, to be averaged on their own, instead of joining the bucket.
  [[nodiscard]] virtual bool leaves_sparse_gradients() const { return false; }
  /// Adds `gradient` to what the store holds for `parameter`.
  virtual void take(Parameter& parameter, const at::Tensor& gradient) = 0;
  /// A tensor that is free to be overwritten, and that `take` would not copy. Undefined if there is none.
  virtual at::Tensor free_place(const Parameter& /*parameter*/) { return {}; }
  /// Whether this rank has something for `parameter` that the others have not seen.
  [[nodiscard]] virtual bool has_gradient(const Parameter& parameter) const = 0;
  /// The gradients, times the data group's `gradient_scale`, and a place for this rank's part of their average.
  /// It may be called again if the transfer could not start.
  [[nodiscard]] virtual Parcel pack() = 0;
  virtual void unpack(const Parcel& averaged) = 0;
  /// For a bucket that must leave before it is full. The function does not need the store, and may outlive it.
  [[nodiscard]] virtual PackZeros packer_of_zeros() const = 0;
  /// Keeps the average of that parcel, while another thread may `take`. A `pack` follows.
  virtual void add_average(const at::Tensor& average) = 0;
  /// Called once the caller's stream has waited for the transfer, whose input may then be freed.
  virtual void release_input() {}
  /// Defines `.grad()` for the parameters that had a gradient here, or are flagged in `has_gradient_anywhere` if it is
  /// given.
  virtual void finish(std::span<const std::int32_t> has_gradient_anywhere) = 0;

  /// This rank's shard of a defined `.grad()`.
  [[nodiscard]] virtual at::Tensor own_part(const Parameter& parameter) const = 0;
  /// Whether a defined `.grad()` has been zeroed, if the store knows. Otherwise only its values can tell.
  [[nodiscard]] virtual std::optional<bool> was_zeroed(const Parameter& /*parameter*/) const { return std::nullopt; }
};

/// `window = gradient * scale`, in one pass. They may be the same.
void copy_scaled(at::Tensor window, const at::Tensor& gradient, double scale);

/// This rank's shard of a bucket's weights, for the optimizer to update.
class WeightStore {
 public:
  virtual ~WeightStore() = default;

  /// What the optimizer works on, between `begin_step` and `end_step`.
  [[nodiscard]] virtual const at::Tensor& master() const = 0;
  virtual void begin_step() = 0;
  /// Returns what the shard group must now gather, if anything. It must follow a step that threw too, with `updated`
  /// off, because the other ranks are waiting for that.
  [[nodiscard]] virtual std::optional<Parcel> end_step(bool updated) = 0;

  /// The shard, if that is all that this rank has of the weights. The caller may change it: no gathered copy is left.
  [[nodiscard]] virtual at::Tensor only_shard() { return {}; }

  /// Whether the program has given a sharded parameter a whole tensor of its own, as `set_data` does. Its shard is
  /// then out of date. Throws if that tensor is sharded too.
  [[nodiscard]] virtual bool has_new_data(const Parameter& /*parameter*/) const { return false; }
  /// Brings this rank's shard of such a parameter up to date.
  virtual void keep_own_part(const Parameter& /*parameter*/) {}

  /// Makes the full parameters readable and writable until `close`. Collective.
  virtual void open() {}
  virtual void close(bool /*keep_changes*/) {}
};

/// Takes a rank's piece of a parameter that may not be whole yet, as `Spill::copy_range` does.
using CopyRange = std::function<bool(const at::Tensor& parameter, std::int64_t first, const at::Tensor& piece)>;

/// Parameters of one dtype, laid end to end so that they, or their gradients, travel as one message.
/// Under a sharded strategy each rank owns one of its equal parts. Strategies differ only in its two stores.
class Bucket : public std::enable_shared_from_this<Bucket> {
 public:
  struct Shards {
    int own = 0;
    int count = 1;
  };
  /// Where a parameter and this rank's shard overlap, in elements.
  struct Overlap {
    std::int64_t in_parameter;
    std::int64_t in_shard;
    std::int64_t length;
  };

  Bucket(std::vector<Parameter> parameters, c10::Device device, Shards shards, GradientListener& listener);
  ~Bucket();
  Bucket(const Bucket&) = delete;
  Bucket& operator=(const Bucket&) = delete;

  [[nodiscard]] std::span<Parameter> parameters() { return parameters_; }
  [[nodiscard]] std::size_t index_of(const Parameter& parameter) const { return &parameter - parameters_.data(); }
  [[nodiscard]] GradientListener& listener() const { return listener_; }
  [[nodiscard]] const at::TensorOptions& options() const { return options_; }
  [[nodiscard]] std::int64_t elements() const { return elements_; }
  [[nodiscard]] std::int64_t shard_elements() const { return elements_ / shards_.count; }
  [[nodiscard]] std::size_t bytes() const { return elements_ * options_.dtype().itemsize(); }
  [[nodiscard]] Load load() const;

  /// The parts of a tensor that is laid out like the bucket.
  [[nodiscard]] static at::Tensor window(const at::Tensor& flat, const Parameter& parameter);
  [[nodiscard]] at::Tensor own_shard(const at::Tensor& flat) const;

  [[nodiscard]] Overlap overlap(const Parameter& parameter) const;
  /// A parameter's part of a tensor that is laid out like this rank's shard.
  [[nodiscard]] at::Tensor piece(const at::Tensor& shard, const Parameter& parameter) const;
  /// This rank's part of a tensor that is shaped like `parameter`.
  [[nodiscard]] at::Tensor own_part(const at::Tensor& whole, const Parameter& parameter) const;

  /// Throws unless `tensor` has the shape, dtype and device that `parameter` had at setup.
  void require_like(const Parameter& parameter, const at::Tensor& tensor) const;

  /// Whether `.grad()` is sparse, and stays so.
  [[nodiscard]] bool has_sparse_gradient(const Parameter& parameter) const;
  /// Moves `.grad()` into the gradient store, if it is defined and does not stay sparse.
  void take_gradient(Parameter& parameter) const;
  void take_all_gradients();

  std::unique_ptr<GradientStore> gradients;
  /// Null unless the strategy shards.
  std::unique_ptr<WeightStore> weights;
  /// Its place in the schedule of the backward pass under way.
  std::size_t slot = 0;
  /// Whether it travels together with its neighbours, up to `kDeviceMessageBytes`.
  bool shares_messages = false;

 private:
  std::vector<Parameter> parameters_;
  GradientListener& listener_;
  at::TensorOptions options_;
  Shards shards_;
  std::int64_t elements_ = 0;
};

}  // namespace heddle
