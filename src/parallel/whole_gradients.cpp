#include "parallel/whole_gradients.h"

#include <ATen/ops/zeros.h>

#include <vector>

#include "compat/released_storage.h"
#include "device/stream.h"

namespace heddle {
namespace {

class WholeGradients final : public GradientStore {
 public:
  WholeGradients(Bucket& bucket, double scale)
      : bucket_(bucket), scale_(scale), held_(bucket.parameters().size()), scaled_(held_.size()) {}

  void begin() override {
    // A gradient that the program kept from an earlier step must keep its value, as it does in plain LibTorch.
    if (flat_.defined() && is_referenced_elsewhere()) {
      flat_.reset();
      windows_.clear();
    }
  }

  [[nodiscard]] bool leaves_sparse_gradients() const override { return true; }

  void take(Parameter& parameter, const at::Tensor& gradient) override {
    const std::size_t index = bucket_.index_of(parameter);
    const at::Tensor& window = window_at(index);
    if (held_[index] || reduced_) {
      // To an average, perhaps: averaging that again changes nothing.
      window.add_(gradient, scaled_[index] ? scale_ : 1);
    } else if (scale_ != 1 && parameter.unsynced) {  // an old gradient may not travel at all
      copy_scaled(window, gradient, scale_);
      scaled_[index] = true;
    } else if (!gradient.is_same(window)) {
      window.copy_(gradient);
    }
    held_[index] = true;
  }

  at::Tensor free_place(const Parameter& parameter) override {
    const std::size_t index = bucket_.index_of(parameter);
    return held_[index] || reduced_ ? at::Tensor() : window_at(index);
  }

  [[nodiscard]] bool has_gradient(const Parameter& parameter) const override {
    return parameter.unsynced && held_[bucket_.index_of(parameter)];
  }

  [[nodiscard]] Parcel pack() override {
    for (std::size_t index = 0; index < held_.size(); ++index) {
      if (!held_[index] && !reduced_) {
        window_at(index).zero_();
      } else if (scale_ != 1 && !scaled_[index]) {
        windows_[index].mul_(scale_);
      }
      scaled_[index] = scale_ != 1;
    }
    reduced_ = true;
    // If this rank sent zeros earlier, the others hold that partial average. With it here too, averaging preserves it.
    keep_for_current_stream(earlier_average_);
    if (earlier_average_.defined()) flat_.add_(std::exchange(earlier_average_, {}), scale_);
    return {flat_, flat_};
  }

  void unpack(const Parcel& /*averaged*/) override { scaled_.assign(scaled_.size(), false); }

  [[nodiscard]] PackZeros packer_of_zeros() const override {
    return [elements = bucket_.elements(), options = bucket_.options()] {
      const at::Tensor zeros = at::zeros({elements}, options);
      return Parcel{zeros, zeros};
    };
  }

  void add_average(const at::Tensor& average) override { earlier_average_ = average; }

  void finish(std::span<const std::int32_t> has_gradient_anywhere) override {
    for (std::size_t index = 0; index < held_.size(); ++index) {
      const bool from_others = reduced_ && !has_gradient_anywhere.empty() && has_gradient_anywhere[index] != 0;
      if (scaled_[index]) windows_[index].div_(scale_);  // the pass failed before the bucket left
      if (held_[index] || from_others) bucket_.parameters()[index].tensor.mutable_grad() = windows_[index];
      held_[index] = scaled_[index] = false;
    }
    keep_for_current_stream(flat_);  // `pack` may have made it
    earlier_average_.reset();
    reduced_ = false;
  }

  [[nodiscard]] at::Tensor own_part(const Parameter& parameter) const override {
    return bucket_.own_part(parameter.tensor.grad(), parameter);
  }

 private:
  const at::Tensor& window_at(std::size_t index) {
    if (!flat_.defined()) {
      flat_ = at::zeros({bucket_.elements()}, bucket_.options());
      for (const Parameter& parameter : bucket_.parameters()) windows_.push_back(Bucket::window(flat_, parameter));
    }
    return windows_[index];
  }

  [[nodiscard]] bool is_referenced_elsewhere() const {
    if (storage_users(flat_) > 1 + windows_.size()) return true;
    for (const Parameter& parameter : bucket_.parameters()) {
      const at::Tensor& window = windows_[bucket_.index_of(parameter)];
      if (window.use_count() > 1 && !parameter.tensor.grad().is_same(window)) return true;
    }
    return false;
  }

  Bucket& bucket_;
  double scale_;
  at::Tensor flat_;  // made on first use, so frozen parameters cost nothing
  std::vector<at::Tensor> windows_;
  at::Tensor earlier_average_;
  std::vector<bool> held_;
  std::vector<bool> scaled_;
  bool reduced_ = false;
};

}  // namespace

std::unique_ptr<GradientStore> make_whole_gradients(Bucket& bucket, double scale) {
  return std::make_unique<WholeGradients>(bucket, scale);
}

}  // namespace heddle
