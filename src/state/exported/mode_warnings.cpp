#include "state/exported/mode_warnings.h"

#include <algorithm>

namespace heddle::exported {

void ModeWarnings::warn_of_left_on(const ModeFindings& modes) {
  if (modes.left_on.empty() || has_warned_of_left_on_.exchange(true)) return;
  constexpr std::size_t kMostListed = 5;
  notice(concat("[ExportedModule] After eval(), ", path_.string(), " still ",
                join_first(modes.left_on, kMostListed, "; "),
                ". If Python's model does so only in training, evaluate with a second export, made in eval mode."));
}

void ModeWarnings::warn_if_unfit_for_training(const torch::nn::Module& root, const std::vector<at::Tensor>& weights) {
  const bool was_in_evaluation = in_evaluation_.has_evaluation && !in_evaluation_.has_training;
  if (!was_in_evaluation && !is_decomposed_) return;
  const auto is_trained = [](const at::Tensor& weight) { return weight.defined() && weight.requires_grad(); };
  if (!root.is_training() || !at::GradMode::is_enabled() || std::ranges::none_of(weights, is_trained)) return;
  if (has_warned_of_training_.exchange(true)) return;
  if (was_in_evaluation) {
    notice(concat("[ExportedModule] ", path_.string(), " was exported in eval mode, so it trains without dropout and ",
                  "with fixed BatchNorm statistics. Call model.train() before torch.export.export, or eval() here."));
  }
  if (is_decomposed_) {
    notice(concat("[ExportedModule] ", path_.string(), " has been through run_decompositions, which can change ",
                  "gradients and drop casts to fp32. To train it, save what torch.export.export returns."));
  }
}

}  // namespace heddle::exported
