#include <c10/core/InferenceMode.h>
#include <heddle/error.h>
#include <heddle/nn/exported_module.h>

#include <deque>
#include <mutex>

#include "checkpoint/source.h"
#include "compat/operator_tap.h"
#include "compat/operators.h"
#include "compat/storage.h"
#include "compat/tensor.h"
#include "precision/default_dtype.h"
#include "state/exported/argument_check.h"
#include "state/exported/constants.h"
#include "state/exported/lowering.h"
#include "state/exported/mode_warnings.h"
#include "state/exported/trees.h"
#include "state/exported/weights.h"

namespace heddle::detail {

namespace pt2 = checkpoint::pt2;

/// What an `ExportedModule` and its copies share. Several threads may call it at once.
class ImportedModel {
 public:
  ImportedModel(std::filesystem::path path, pt2::Archive archive, const nn::ExportedOptions& options)
      : path_(std::move(path)),
        resolved_(std::move(archive.program), options.recompute),
        rules_(resolved_.program),
        weights_(std::move(archive.weights)),
        // Lowering also finds a bad node, before any weight is read.
        warnings_(path_, lowered_for({std::vector<bool>(resolved_.modules.size(), false)})->modes,
                  program().is_decomposed) {
    for (const std::string& condition : rules_.unchecked())
      notice(concat("[ExportedModule] ", path_.string(), " holds only if ", condition, ", which Heddle cannot check."));
  }

  void read_weights(const checkpoint::File& file) { tensors_ = exported::read_weights(file, program(), weights_); }
  [[nodiscard]] const std::filesystem::path& path() const { return path_; }
  [[nodiscard]] const std::string& class_name() const { return resolved_.modules.root_class(); }
  void register_in(torch::nn::Module& root) const { resolved_.modules.register_in(root, program(), tensors_); }

  void warn_of_evaluation() { warnings_.warn_of_evaluation(); }

  Tree call(const torch::nn::Module& root, const std::vector<Tree>& arguments) {
    const std::vector<const Tree*> leaves = exported::leaves_of_arguments(program(), arguments);
    exported::check_arguments(leaves, program(), rules_, path_);
    std::vector<at::Tensor> inputs;
    std::shared_ptr<const exported::Lowered> lowered;
    exported::Setting setting;
    {
      const std::scoped_lock lock(mutex_);
      setting = setting_for(root, leaves);
      lowered = lowered_for(setting);
      move_constants(setting);
      inputs = tensors_;
    }
    warnings_.warn_of_left_on(lowered->modes);
    warnings_.warn_if_unfit_for_training(root, inputs);

    // The caller's tensor, and the copy in the model's dtype that the graph is given and may write to.
    struct Cast {
      at::Tensor given;
      at::Tensor copy;
      std::uint32_t version;
    };
    std::vector<Cast> casts;
    for (std::size_t i = 0; i < leaves.size(); ++i) {
      const pt2::ArgumentLeaf& leaf = rules_.leaves()[i];
      if (leaf.form == nullptr) continue;
      at::Tensor& input = inputs[leaf.input] =
          leaf.form->dtype ? leaves[i]->tensor : wrap_number(leaves[i]->plain.toInt());
      if (leaf.form->dtype == nullptr || !input.is_floating_point()) continue;
      const c10::ScalarType dtype = setting.stored_dtype(checkpoint::scalar_type_of(*leaf.form->dtype));
      if (input.scalar_type() == dtype) continue;
      input = input.to(dtype);
      casts.push_back({leaves[i]->tensor, input, version_of(input)});
    }
    std::vector<at::Tensor> outputs = run(*lowered, std::move(inputs));
    for (const Cast& cast : casts) {
      if (version_of(cast.copy) != cast.version) cast.given.copy_(cast.copy);
    }
    return result_of(std::move(outputs));
  }

 private:
  [[nodiscard]] const pt2::Program& program() const { return resolved_.program; }

  [[nodiscard]] exported::Setting setting_for(const torch::nn::Module& root,
                                              const std::vector<const Tree*>& leaves) const {
    exported::Setting setting{resolved_.modules.training_flags(root)};
    std::optional<c10::Device> device;
    for (std::size_t i = 0; i < tensors_.size(); ++i) {
      if (!weights_[i] || program().inputs[i].role == pt2::Input::Role::kConstant) continue;
      device = device.value_or(tensors_[i].device());
      const c10::ScalarType exported = checkpoint::scalar_type_of(*weights_[i]->dtype);
      if (tensors_[i].scalar_type() != exported) setting.dtypes.emplace(exported, tensors_[i].scalar_type());
    }
    const std::optional<c10::ScalarType> of_job = thread_default_dtype();
    for (std::size_t i = 0; i < leaves.size(); ++i) {
      if (leaves[i] == nullptr || !leaves[i]->tensor.defined()) continue;
      device = device.value_or(leaves[i]->tensor.device());
      const c10::ScalarType exported = checkpoint::scalar_type_of(*rules_.leaves()[i].form->dtype);
      if (of_job && c10::isFloatingType(exported) && exported != of_job) setting.dtypes.emplace(exported, *of_job);
    }
    setting.device = device.value_or(c10::kCPU);
    setting.has_autocast = is_autocast_on(setting.device);
    return setting;
  }

  std::shared_ptr<const exported::Lowered> lowered_for(const exported::Setting& setting) {
    constexpr std::size_t kMostKept = 8;
    for (const auto& [own, lowered] : lowered_) {
      if (own == setting) return lowered;
    }
    const c10::InferenceMode ordinary_tensors(false);
    if (lowered_.size() == kMostKept) lowered_.pop_front();
    return lowered_.emplace_back(setting, std::make_shared<const exported::Lowered>(lower(resolved_, setting))).second;
  }

  /// Constants are not registered, as no state dict of Python's has them. So `setup` has not moved them.
  void move_constants(const exported::Setting& setting) {
    for (std::size_t i = 0; i < tensors_.size(); ++i) {
      if (program().inputs[i].role != pt2::Input::Role::kConstant) continue;
      const c10::Device device = exported::device_for(weights_[i]->was_on_cpu, program(), setting);
      const c10::ScalarType dtype = setting.computed_dtype(checkpoint::scalar_type_of(*weights_[i]->dtype));
      if (tensors_[i].device() == device && tensors_[i].scalar_type() == dtype) continue;
      const OperatorTap::Switch unrecorded(nullptr);
      const c10::InferenceMode ordinary_tensors(false);
      tensors_[i] = tensors_[i].to(device, dtype);
    }
  }

  static std::vector<at::Tensor> run(const exported::Lowered& lowered, std::vector<at::Tensor> inputs) {
    // Backward may need the old value of what is updated.
    std::vector<at::Tensor> targets;
    targets.reserve(lowered.updated.size());
    for (const std::size_t input : lowered.updated)
      targets.push_back(std::exchange(inputs[input], inputs[input].clone()));
    std::vector<at::Tensor> outputs = lowered.runner.run(std::move(inputs));
    const std::size_t results = outputs.size() - targets.size();
    const at::NoGradGuard no_grad;
    for (std::size_t i = 0; i < targets.size(); ++i) targets[i].copy_(outputs[results + i]);
    outputs.resize(results);
    return outputs;
  }

  [[nodiscard]] Tree result_of(std::vector<at::Tensor> outputs) const {
    std::vector<Tree> leaves;
    for (std::size_t i = 0; i < program().updates.size(); ++i) {
      if (program().updates[i]) continue;
      at::Tensor& output = outputs[leaves.size()];
      leaves.push_back(!output.defined()           ? exported::constant_leaf(program().graph.outputs[i])
                       : is_wrapped_number(output) ? Tree{.plain = unwrap_number(output)}
                                                   : Tree{.tensor = std::move(output)});
    }
    return exported::nested(program().result, leaves);
  }

  std::filesystem::path path_;
  exported::Resolved resolved_;
  pt2::InputRules rules_;
  /// These two have an entry for each of the program's inputs.
  std::vector<std::optional<pt2::Weight>> weights_;
  std::vector<at::Tensor> tensors_;
  std::mutex mutex_;
  std::deque<std::pair<exported::Setting, std::shared_ptr<const exported::Lowered>>> lowered_;
  exported::ModeWarnings warnings_;
};

}  // namespace heddle::detail

namespace heddle::nn {
namespace {

std::shared_ptr<detail::ImportedModel> import_model(const std::filesystem::path& path, const ExportedOptions& options) {
  const auto file = checkpoint::File::open(path, checkpoint::File::Links::kFollow);
  auto model = checkpoint::naming(path, [&] {
    checkpoint::pt2::Archive archive = checkpoint::pt2::read_archive(checkpoint::byte_source_of(file));
    const std::string newer_schema = archive.program.newer_schema;
    try {
      return std::make_shared<detail::ImportedModel>(path, std::move(archive), options);
    } catch (const CheckpointError& error) {
      throw CheckpointError(error.what() + newer_schema);
    }
  });
  model->read_weights(file);
  return model;
}

}  // namespace

ExportedModule::ExportedModule(const std::filesystem::path& path, const ExportedOptions& options)
    : ExportedModule(import_model(path, options)) {}

ExportedModule::ExportedModule(std::shared_ptr<detail::ImportedModel> model)
    : PythonModule(model->class_name()), model_(std::move(model)) {
  checkpoint::naming(model_->path(), [&] { model_->register_in(*this); });
}

void ExportedModule::train(bool on) {
  PythonModule::train(on);
  if (!on) model_->warn_of_evaluation();
}

detail::Tree ExportedModule::invoke(const std::vector<detail::Tree>& arguments) {
  return model_->call(*this, arguments);
}

}  // namespace heddle::nn
