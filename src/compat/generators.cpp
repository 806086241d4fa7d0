#include "compat/generators.h"

#include <ATen/Context.h>

#include <mutex>

#include "compat/dispatch.h"
#include "compat/operators.h"

namespace heddle {
namespace {

thread_local RandomScope* innermost_random_scope = nullptr;

void supply_generator(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  c10::IValue& generator = arguments_of(op, stack)[generator_position(op.schema())];
  if (generator.isNone() && runs_on_cpu(keys)) {
    if (innermost_random_scope != nullptr) {
      generator = innermost_random_scope->generator();
    } else if (const at::Generator* own = GeneratorScope::current()) {
      generator = *own;
    }
  }
  redispatch_below(kRandomKey, op, keys, stack);
}

c10::DispatchKey registered_random_key() {
  static std::once_flag registered;
  std::call_once(registered, [] { intercept_operators<&supply_generator>(kRandomKey, takes_generator); });
  return kRandomKey;
}

}  // namespace

at::Generator default_generator(c10::Device device) {
  const at::Generator* own = device.is_cpu() ? GeneratorScope::current() : nullptr;
  return own != nullptr ? *own : at::globalContext().defaultGenerator(device);
}

GeneratorScope::GeneratorScope(const at::Generator& generator) {
  if (!generator.defined() || (current() != nullptr && *current() == generator)) return;
  held_.emplace(generator);
  key_.emplace(registered_random_key());
}

RandomScope::RandomScope(std::uint64_t seed)
    : seed_(seed), outer_(innermost_random_scope), key_(registered_random_key()) {
  innermost_random_scope = this;
}

RandomScope::~RandomScope() { innermost_random_scope = outer_; }

const at::Generator& RandomScope::generator() {
  if (!generator_.defined()) generator_ = make_cpu_generator(seed_);
  return generator_;
}

}  // namespace heddle
