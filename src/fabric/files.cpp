#include <heddle/fabric.h>

#include "checkpoint/background.h"
#include "state/blend.h"
#include "state/checkpoint.h"
#include "state/exported/export.h"
#include "state/weights.h"

namespace heddle {

void Fabric::save(const std::filesystem::path& path, const State& state, SaveOptions options, CallSite site) {
  const auto turn = runtime_->take_turn();
  save_checkpoint(*runtime_, path, state, options, site);
}

void Fabric::finish_saving() { checkpoint::finish_background_saves(*runtime_->mesh.world); }

Mismatches Fabric::load(const std::filesystem::path& path, const State& state, LoadOptions options, CallSite site) {
  const auto turn = runtime_->take_turn();
  return load_checkpoint(*runtime_, path, state, options, site);
}

std::optional<std::filesystem::path> Fabric::newest_checkpoint(const std::filesystem::path& folder, CallSite site) {
  const auto turn = runtime_->take_turn();
  return find_newest_checkpoint(*runtime_->mesh.world, folder, site);
}

void Fabric::save_weights_of(const std::filesystem::path& path, const torch::nn::Module* model,
                             const SaveWeightsOptions& options, CallSite site) {
  const auto turn = runtime_->take_turn();
  save_model_weights(*runtime_, path, model, options, site);
}

void Fabric::export_to(const detail::PathAndSite& path, const detail::ExportCall& call) {
  exported::export_model(*runtime_, path.path, call, path.site);
}

Mismatches Fabric::load_weights_of(const std::filesystem::path& path, const torch::nn::Module* model,
                                   const WeightsOptions& options, CallSite site) {
  const auto turn = runtime_->take_turn();
  return load_model_weights(*runtime_->mesh.world, path, model, options, site);
}

void Fabric::copy_weights_of(const torch::nn::Module* from, const torch::nn::Module* to, CallSite site) {
  copy_model_weights(*runtime_, from, to, site);
}

void Fabric::blend_weights_of(const torch::nn::Module* from, const torch::nn::Module* to, double fraction,
                              CallSite site) {
  blend_model_weights(*runtime_, from, to, fraction, site);
}

}  // namespace heddle
