#include "parallel/sharding/whole_weights.h"

#include <ATen/ops/zeros.h>

#include "compat/released_storage.h"

namespace heddle {
namespace {

class WholeWeights final : public WeightStore {
 public:
  WholeWeights(Bucket& bucket, c10::Device optimizer_device)
      : bucket_(bucket),
        flat_(at::zeros({bucket.elements()}, bucket.options())),
        shard_(bucket.own_shard(flat_)),
        master_(shard_.to(optimizer_device)) {
    attach_parameters();
  }

  [[nodiscard]] const at::Tensor& master() const override { return master_; }

  void begin_step() override {
    // The program may have written to the weights, or given them other memory, as torch::load does.
    attach_parameters();
    if (!master_.is_same(shard_)) master_.copy_(shard_);
  }

  [[nodiscard]] std::optional<Parcel> end_step(bool updated) override {
    if (updated && !master_.is_same(shard_)) shard_.copy_(master_);
    return Parcel{flat_, shard_};
  }

 private:
  void attach_parameters() {
    for (const Parameter& parameter : bucket_.parameters()) {
      const at::Tensor& tensor = parameter.tensor;
      if (storage_of(tensor) == storage_of(flat_) && tensor.storage_offset() == parameter.offset) continue;
      bucket_.require_like(parameter, tensor);
      tensor.set_data(Bucket::window(flat_, parameter).copy_(tensor.variable_data()));
    }
  }

  Bucket& bucket_;
  at::Tensor flat_;
  at::Tensor shard_;
  at::Tensor master_;
};

}  // namespace

std::unique_ptr<WeightStore> make_whole_weights(Bucket& bucket, c10::Device optimizer_device) {
  return std::make_unique<WholeWeights>(bucket, optimizer_device);
}

}  // namespace heddle
