#include <heddle/state.h>

#include <algorithm>
#include <unordered_map>

#include "compat/tensor.h"
#include "state/archive.h"
#include "state/parameter_shard.h"

namespace heddle::detail {
namespace {

struct Named {
  at::Tensor tensor;
  bool is_parameter;
  /// Several for a tied weight.
  std::vector<std::string> keys;
};

std::vector<Named> tensors_of(const torch::nn::Module& model, const std::string& prefix) {
  std::vector<Named> tensors;
  std::unordered_map<TensorId, std::size_t> places;
  for (const bool parameters : {true, false}) {
    for (const auto& item : parameters ? model.named_parameters() : model.named_buffers()) {
      const auto [place, is_new] = places.emplace(identity_of(*item), tensors.size());
      if (is_new) tensors.push_back({*item, parameters, {}});
      tensors[place->second].keys.push_back(prefix + item.key());
    }
  }
  return tensors;
}

}  // namespace

void transfer_model(Archive& archive, const std::string& key, const torch::nn::Module* model) {
  if (model == nullptr)
    throw UsageError(
        concat("[checkpoint] The model ", key, key.empty() ? "" : " ", "is empty: its holder or pointer is null."));
  archive.note_model(key);
  for (const auto& [tensor, is_parameter, keys] : tensors_of(*model, key.empty() ? "" : key + '/')) {
    if (archive.trainable_only && is_parameter && !tensor.requires_grad()) {
      for (const std::string& name : keys) archive.pass_over(name);
      continue;
    }
    // A file may have a tied weight under any one of its names.
    const auto stored =
        std::ranges::find_if(keys, [&](const auto& name) { return archive.find_tensor(name) != nullptr; });
    const std::string& first = stored != keys.end() ? *stored : keys.front();
    if (tensor.layout() != at::kStrided) {
      archive.note_misfit(first, "it is sparse. Register its to_dense(), or keep it out of the model's buffers");
      continue;
    }
    checkpoint::LocalShard shard = shard_of(tensor);
    shard.value_check = is_parameter ? checkpoint::ValueCheck::kFinite : checkpoint::ValueCheck::kNoNan;
    if (archive.tensor(first, shard) && is_assigning(archive)) note_assigned(tensor);
    for (const std::string& name : keys) {
      if (name != first) archive.alias(name, first);
    }
  }
}

}  // namespace heddle::detail
