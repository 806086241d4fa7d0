#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

namespace heddle {

class Bucket;
class GradientHook;
struct Mesh;

/// Where tensor parallelism has cut a parameter.
struct Division {
  std::int64_t dim;
  std::int64_t start;
  std::int64_t whole_size;
};

/// A parameter of a set-up model, and its place in a bucket. A tied parameter has one.
struct Parameter {
  at::Tensor tensor;
  std::string name;
  /// Counts the job's parameters, and so is the same on every rank.
  std::int64_t number = 0;
  Bucket* bucket = nullptr;
  /// In elements, from the start of the bucket.
  std::int64_t offset = 0;
  c10::DimVector sizes = {};
  c10::DimVector strides = {};
  /// Set if it is only this rank's part.
  std::optional<Division> divided = {};
  /// What a sharded optimizer updates in its place.
  at::Tensor piece = {};
  /// Its gradient has grown on this rank since the last synced backward pass.
  bool unsynced = false;
  /// Its gradient will probably be sparse, so its bucket should not wait for it.
  bool expects_sparse_gradient = false;
  /// Set between `start_listening` and `stop_listening`.
  mutable std::shared_ptr<GradientHook> hook = {};

  /// Null unless `tensor` belongs to a set-up model. It is found even if its gradient hook has been replaced.
  static Parameter* of(const at::Tensor& tensor);
};

class GradientListener {
 public:
  /// Called on autograd's thread, once the gradient has been added to `.grad()`.
  virtual void on_gradient(Parameter& parameter) = 0;
  /// Where `on_gradient` would copy a new gradient to in the backward pass under way, if that memory is free now.
  virtual at::Tensor place_for_gradient(const Parameter& parameter) = 0;
  /// Of the job that has set the parameters up.
  [[nodiscard]] virtual const Mesh& mesh() const = 0;

 protected:
  ~GradientListener() = default;
};

/// Ties `parameter` to its tensor, until `stop_listening`. It works for a tensor that is unfrozen later, too.
void start_listening(Parameter& parameter, GradientListener& listener);
void stop_listening(const Parameter& parameter);

/// Throws a `UsageError` if the program has replaced the tensor's gradient hook, so that its gradient would stay on
/// this rank. Cheap enough for every parameter at every backward pass.
void require_listening(const Parameter& parameter);

}  // namespace heddle
