#include "parallel/model_check.h"

#include <heddle/error.h>

#include <algorithm>
#include <map>
#include <sstream>
#include <unordered_map>

#include "base/describe.h"
#include "base/hash.h"
#include "base/text.h"
#include "compat/released_storage.h"
#include "compat/tensor.h"

namespace heddle {
namespace {

/// One line per tensor.
std::string outline(const torch::nn::Module& model, bool with_buffers) {
  std::string text;
  std::unordered_map<TensorId, std::string> first_name;
  for (const auto& item : model.named_parameters()) {
    const auto [first, is_new] = first_name.emplace(identity_of(*item), item.key());
    text += concat(item->requires_grad() ? "" : "frozen ", "parameter \"", item.key(), "\" ", describe(*item));
    if (!item->is_contiguous()) text += concat(" with strides ", item->strides());
    text += is_new ? "\n" : concat(" tied to \"", first->second, "\"\n");
  }
  if (!with_buffers) return text;
  for (const auto& item : model.named_buffers()) text += concat("buffer \"", item.key(), "\" ", describe(*item), "\n");
  return text;
}

std::string next_line(std::istream& lines) {
  std::string line;
  return std::getline(lines, line) ? line : "nothing more";
}

}  // namespace

void require_new_model(DataParallel& models, const torch::nn::Module& model) {
  const auto is_another_jobs = [&](const at::Tensor& tensor) { return Parameter::of(tensor) && !models.find(tensor); };
  if (models.contains(model) || std::ranges::any_of(model.parameters(), is_another_jobs)) {
    throw UsageError(concat("[setup] This model (", model.name(), ") is already set up. Call setup once for each ",
                            "model, and keep using the Module that it returned."));
  }
  const bool moves_data = models.sharding().shards_optimizer() || models.mesh().tensor->size() > 1;
  std::map<std::pair<const c10::StorageImpl*, std::int64_t>, TensorId> by_address;
  for (const auto& item : model.named_parameters()) {
    const auto refuse = [&](const char* problem) {
      throw UsageError(concat("[setup] Parameter \"", item.key(), "\" ", problem));
    };
    if (item->layout() != at::kStrided || !item->is_leaf())
      refuse("is sparse or computed. Parameters must be dense leaf tensors.");
    TensorId own = identity_of(*item);
    const auto first = by_address.emplace(std::pair(storage_of(*item), item->storage_offset()), own).first;
    if (moves_data && item->numel() > 0 && first->second != own) {
      refuse(
          "shares its memory with another, and sharding would part them. Tie them as one tensor: b->weight = "
          "a->weight.");
    }
  }
}

void require_same_model(Group& group, const torch::nn::Module& model, bool with_buffers, const Call& call) {
  if (group.size() == 1) return;
  group.agree(call);
  const std::string own = outline(model, with_buffers);
  const auto prints = group.all_gather(std::to_string(fingerprint(own)));
  const auto other = std::ranges::find_if(prints, [&](const std::string& print) { return print != prints[0]; });
  if (other == prints.end()) return;

  const auto odd_rank = other - prints.begin();
  const auto outlines = group.all_gather(own);
  std::istringstream first(outlines[0]);
  std::istringstream second(outlines[odd_rank]);
  std::string expected;
  std::string found;
  while (expected == found && (first || second)) {
    expected = next_line(first);
    found = next_line(second);
  }
  const bool in_buffers = expected.starts_with("buffer") || found.starts_with("buffer");
  throw UsageError(concat("[setup] The ranks built different models: rank 0 has ", expected, " where rank ", odd_rank,
                          " has ", found, ". Build the same model on every rank",
                          in_buffers ? ", or let buffers differ with setup(model, {.sync_buffers = false})." : "."));
}

void require_unshared_model(Group& group, const torch::nn::Module& model, const Call& call) {
  if (group.size() == 1) return;
  std::string own;
  for (const auto& tensors : {model.named_parameters(), model.named_buffers()}) {
    for (const auto& item : tensors) {
      if (const void* storage = storage_of(*item)) own += concat(storage, " ", item.key(), "\n");
    }
  }
  group.agree(call);
  const std::vector<std::string> all = group.all_gather(own);
  std::unordered_map<std::string, int> owners;
  for (int rank = 0; rank < group.size(); ++rank) {
    std::istringstream lines(all[rank]);
    for (std::string storage, name; lines >> storage && std::getline(lines >> std::ws, name);) {
      const int owner = owners.emplace(storage, rank).first->second;
      if (owner == rank) continue;
      throw UsageError(concat("[setup] Ranks ", owner, " and ", rank, " have \"", name, "\" in the same memory, and ",
                              "would both write to it. Build the model inside the function that launch runs. To start ",
                              "from the host's weights, call fabric.copy_weights(host_model, model) after setup."));
    }
  }
}

}  // namespace heddle
