#include "parallel/parameter.h"

#include <c10/util/flat_hash_map.h>
#include <heddle/error.h>

#include <mutex>

#include "base/text.h"
#include "compat/gradient_hook.h"
#include "compat/tensor.h"

namespace heddle {
namespace {

/// Leads from a bare tensor, which is all that an optimizer or a `State` has, to its `Parameter`. The link is not kept
/// in the gradient hook, because a program can replace that.
struct ParameterIndex {
  std::mutex mutex;
  ska::flat_hash_map<TensorId, Parameter*> parameters;
};

ParameterIndex& parameter_index() {
  static auto* const kIndex = new ParameterIndex;  // never freed: a model in a static variable may outlive it
  return *kIndex;
}

}  // namespace

Parameter* Parameter::of(const at::Tensor& tensor) {
  ParameterIndex& index = parameter_index();
  const std::scoped_lock lock(index.mutex);
  const auto entry = index.parameters.find(identity_of(tensor));
  return entry != index.parameters.end() ? entry->second : nullptr;
}

void start_listening(Parameter& parameter, GradientListener& listener) {
  parameter.hook = std::make_shared<GradientHook>(parameter.tensor, [&] { listener.on_gradient(parameter); });
  const std::scoped_lock lock(parameter_index().mutex);
  parameter_index().parameters[identity_of(parameter.tensor)] = &parameter;
}

void stop_listening(const Parameter& parameter) {
  parameter.hook.reset();
  ParameterIndex& index = parameter_index();
  const std::scoped_lock lock(index.mutex);
  const auto entry = index.parameters.find(identity_of(parameter.tensor));
  if (entry != index.parameters.end() && entry->second == &parameter) index.parameters.erase(entry);
}

void require_listening(const Parameter& parameter) {
  if (parameter.hook && parameter.hook->is_installed()) return;
  throw UsageError(concat("[backward] The program has replaced the post-accumulate-grad hook of \"", parameter.name,
                          "\", through which Heddle averages its gradient over the ranks. Set your hook before ",
                          "setup(model), and Heddle will call it; or use tensor.register_hook."));
}

}  // namespace heddle
