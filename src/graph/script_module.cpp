#include <heddle/error.h>
#include <heddle/nn/script_module.h>

#include "base/exception_text.h"
#include "base/text.h"
#include "compat/script.h"

namespace heddle::nn {
namespace {

torch::jit::Module read_script(const std::filesystem::path& path) try {
  return load_script_on_cpu(path.string());
} catch (...) {
  if (is_pt2_archive(path.string())) {
    throw CheckpointError(concat("[ScriptModule] ", path.string(), " is a .pt2 archive of torch.export, not ",
                                 "TorchScript. Read it with heddle::nn::ExportedModule."));
  }
  throw CheckpointError(concat("[ScriptModule] Cannot read ", path.string(), ": ", text_of(std::current_exception()),
                               "\nIt must come from torch.jit.save. For a file of weights, use fabric.load_weights."));
}

bool is_alias(const at::Tensor& a, const at::Tensor& b) {
  return a.is_alias_of(b) && a.storage_offset() == b.storage_offset() && a.sizes() == b.sizes() &&
         a.strides() == b.strides();
}

/// A script's submodule, whose mode can be set by itself.
class Part final : public torch::nn::Module {
 public:
  explicit Part(const torch::jit::Module& script) : script_(script) {}

  void train(bool on) override {
    script_.train(on);
    Module::train(on);
  }

 private:
  torch::jit::Module script_;
};

}  // namespace

ScriptModule::ScriptModule(const std::filesystem::path& path) : ScriptModule(read_script(path)) {}

ScriptModule::ScriptModule(const torch::jit::Module& script) : PythonModule("ScriptModule"), script_(script) {
  if (!script_.hasattr("training")) {
    throw UsageError("[ScriptModule] A frozen module has no parameters to train. Export it without torch.jit.freeze.");
  }
  mirror(script_, *this);
  ScriptModule::train();  // as a new module is, though most are exported for evaluation
}

void ScriptModule::mirror(const torch::jit::Module& from, torch::nn::Module& to) {
  for (const auto& parameter : from.named_parameters(/*recurse=*/false))
    to.register_parameter(parameter.name, parameter.value, parameter.value.requires_grad());
  for (const auto& buffer : from.named_buffers(/*recurse=*/false))
    script_buffers_.push_back({from, buffer.name, to.register_buffer(buffer.name, buffer.value)});
  for (const auto& child : from.named_children())
    mirror(child.value, *to.register_module(child.name, std::make_shared<Part>(child.value)));
}

void ScriptModule::train(bool on) {
  script_.train(on);
  torch::nn::Module::train(on);
  if (on || std::exchange(has_checked_eval_, true)) return;
  if (const auto frozen = operators_fixed_in_training(script_); !frozen.empty()) {
    notice(concat("[ScriptModule] eval() cannot reach ", join(frozen),
                  ", which the script has fixed in training mode, ",
                  "as torch.jit.trace does. Use torch.export and heddle::nn::ExportedModule, or torch.jit.script."));
  }
}

c10::IValue ScriptModule::invoke(const std::string& method, std::vector<c10::IValue> inputs) {
  // A script that assigns to a buffer puts a new tensor in its place, whose data the buffer then takes. Autograd must
  // keep the old data, so the script sees an alias.
  for (Buffer& buffer : script_buffers_) buffer.owner.setattr(buffer.name, buffer.tensor.detach());
  c10::IValue result = call_unoptimised(script_.get_method(method), std::move(inputs));
  for (Buffer& buffer : script_buffers_) {
    const c10::IValue now = buffer.owner.attr(buffer.name);
    if (now.isTensor() && !is_alias(now.toTensor(), buffer.tensor)) buffer.tensor.set_data(now.toTensor().detach());
    buffer.owner.setattr(buffer.name, buffer.tensor);
  }
  return result;
}

}  // namespace heddle::nn
