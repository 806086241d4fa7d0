#include "parallel/sharding/sharded_weights.h"

#include <ATen/ops/zeros.h>
#include <heddle/error.h>

#include "base/text.h"
#include "compat/operator_watch.h"
#include "parallel/sharding/marked_storage.h"

namespace heddle {
namespace {

constexpr const char* kUseTheScope = "inside fabric.with_full_parameters(model, [&] { ... }).";

std::string unit_name(Bucket& bucket) {
  const auto parameters = bucket.parameters();
  if (parameters.size() == 1) return concat("unit \"", parameters.front().name, "\"");
  return concat("unit \"", parameters.back().name, "\" to \"", parameters.front().name, "\"");
}

class ShardedWeights final : public WeightStore {
 public:
  ShardedWeights(Bucket& bucket, std::shared_ptr<Residency> residency, ShardHomes homes,
                 std::optional<c10::ScalarType> autocast_dtype, const CopyRange& copy_range)
      : bucket_(bucket),
        residency_(std::move(residency)),
        name_(unit_name(bucket)),
        shard_(at::zeros({bucket.shard_elements()}, bucket.options().device(homes.weights))),
        master_(shard_.to(homes.optimizer)),
        wide_(*this, shard_.scalar_type()) {
    if (autocast_dtype && shard_.scalar_type() == at::kFloat) narrow_.emplace(*this, *autocast_dtype);
    for (const Parameter& parameter : bucket.parameters()) {
      if (!copy_range(parameter.tensor, bucket.overlap(parameter).in_parameter, bucket.piece(shard_, parameter)))
        keep_own_part(parameter);
      parameter.tensor.set_data(wide_.tensor(parameter));
    }
  }

  [[nodiscard]] const at::Tensor& master() const override { return master_; }

  void begin_step() override {
    if (open_scopes_ > 0) throw UsageError("[step] A step cannot be taken inside with_full_parameters.");
    for (const Parameter& parameter : bucket_.parameters()) {
      if (!is_attached(parameter)) {
        throw UsageError(concat("[step] Parameter \"", parameter.name, "\" was given new data, which its shards know ",
                                "nothing of. Change parameters ", kUseTheScope));
      }
    }
    invalidate();
    if (!master_.is_same(shard_)) master_.copy_(shard_);
  }

  [[nodiscard]] std::optional<Parcel> end_step(bool updated) override {
    if (updated && !master_.is_same(shard_)) shard_.copy_(master_);
    return std::nullopt;
  }

  [[nodiscard]] at::Tensor only_shard() override {
    if (open_scopes_ > 0) return {};
    invalidate();
    return shard_;
  }

  [[nodiscard]] bool has_new_data(const Parameter& parameter) const override {
    if (open_scopes_ > 0 || is_attached(parameter)) return false;
    if (!is_marked(parameter.tensor)) return true;
    throw UsageError(concat("[fsdp] Parameter \"", parameter.name, "\" was given a view of a sharded weight as its ",
                            "data, so its values cannot be read. Give it a clone() of that view."));
  }

  void keep_own_part(const Parameter& parameter) override {
    bucket_.piece(shard_, parameter).copy_(bucket_.own_part(parameter.tensor, parameter));
  }

  void open() override {
    residency_->pin(wide_.id, /*ahead=*/false);
    ++open_scopes_;
  }

  void close(bool keep_changes) override {
    for (const Parameter& parameter : bucket_.parameters()) {
      if (keep_changes) keep_own_part(parameter);
    }
    for (const Parameter& parameter : bucket_.parameters()) {
      // torch::load gives a parameter other memory.
      if (!is_attached(parameter)) {
        const at::Tensor window = wide_.tensor(parameter);
        if (keep_changes) window.copy_(parameter.tensor.variable_data());  // for an enclosing scope
        parameter.tensor.set_data(window);
      }
    }
    --open_scopes_;
    residency_->unpin(wide_.id);
    if (open_scopes_ == 0) invalidate();
  }

 private:
  /// The full weights in one dtype.
  class Full final : public MarkedStorage, Gatherable {
   public:
    Full(ShardedWeights& unit, c10::ScalarType dtype)
        : MarkedStorage(
              unit.bucket_.elements(), unit.bucket_.options().dtype(dtype),
              concat("[fsdp] The parameters of ", unit.name_, " are sharded across ranks. Outside of the model's ",
                     "forward, use them ", kUseTheScope)),
          id(unit.residency_->add(*this, unit.name_, unit.shard_, options_)),
          unit_(unit) {}
    ~Full() { unit_.residency_->remove(id); }

    void begin_use(const at::Tensor& /*tensor*/, bool writes) override {
      const bool is_open = unit_.open_scopes_ > 0;
      if (!is_open && !unit_.residency_->in_pass()) throw UsageError(released_message_);
      if (!is_open && writes) {
        throw UsageError(concat("[fsdp] A write to ", unit_.name_,
                                " would be lost when it is released. Change parameters ", kUseTheScope));
      }
      unit_.residency_->pin(id, /*ahead=*/!is_open);
    }
    void end_use() override { unit_.residency_->unpin(id); }

    void keep(const at::Tensor& /*tensor*/) override {
      if (unit_.open_scopes_ > 0) return;
      if (!unit_.residency_->in_pass()) throw UsageError(released_message_);
      unit_.residency_->keep(id, /*asked=*/true);
    }
    void on_address_taken() override { unit_.residency_->keep(id, /*asked=*/false); }

    MarkedStorage* cast_to(c10::ScalarType dtype) override {
      // In an open scope the shards may be out of date, and the other ranks need not be there to help.
      const bool usable = unit_.narrow_ && unit_.open_scopes_ == 0 && unit_.narrow_->options_.dtype() == dtype;
      return usable ? &*unit_.narrow_ : nullptr;
    }

    const std::int64_t id;

   private:
    void install(const at::Tensor& full) override { fill(full); }
    void evict(void* decoy) override {
      if (decoy == nullptr) return release();
      point_at(decoy);
      set_watched(true);
    }
    void watch(bool on) override { set_watched(on); }

    ShardedWeights& unit_;
  };

  void invalidate() {
    residency_->invalidate(wide_.id);
    if (narrow_) residency_->invalidate(narrow_->id);
  }

  [[nodiscard]] bool is_attached(const Parameter& parameter) const {
    const at::Tensor& tensor = parameter.tensor;
    return wide_.holds(tensor) && tensor.storage_offset() == parameter.offset &&
           tensor.sizes() == c10::IntArrayRef(parameter.sizes) &&
           (tensor.strides() == c10::IntArrayRef(parameter.strides) || tensor.numel() <= 1);
  }

  Bucket& bucket_;
  std::shared_ptr<Residency> residency_;
  std::string name_;
  at::Tensor shard_;
  at::Tensor master_;
  int open_scopes_ = 0;
  Full wide_;
  std::optional<Full> narrow_;
};

}  // namespace

std::unique_ptr<WeightStore> make_sharded_weights(Bucket& bucket, std::shared_ptr<Residency> residency,
                                                  ShardHomes homes, std::optional<c10::ScalarType> autocast_dtype,
                                                  const CopyRange& copy_range) {
  return std::make_unique<ShardedWeights>(bucket, std::move(residency), homes, autocast_dtype, copy_range);
}

}  // namespace heddle
