#include "data/random_scope.h"

#include <mutex>
#include <utility>

#include "compat/dispatch.h"
#include "compat/generators.h"
#include "compat/operators.h"

namespace heddle {
namespace {

thread_local RandomScope* innermost = nullptr;

void supply_generator(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  c10::IValue& generator = arguments_of(op, stack)[generator_position(op.schema())];
  if (innermost != nullptr && generator.isNone() && runs_on_cpu(keys)) {
    generator = innermost->generator();
  }
  redispatch_below(kDatasetRandomKey, op, keys, stack);
}

c10::DispatchKey registered_key() {
  static std::once_flag registered;
  std::call_once(registered, [] { intercept_operators<&supply_generator>(kDatasetRandomKey, takes_generator); });
  return kDatasetRandomKey;
}

}  // namespace

RandomScope::RandomScope(std::uint64_t seed) : seed_(seed), outer_(innermost), key_(registered_key()) {
  innermost = this;
}

RandomScope::~RandomScope() { innermost = outer_; }

const at::Generator& RandomScope::generator() {
  if (!generator_.defined()) generator_ = make_cpu_generator(seed_);
  return generator_;
}

}  // namespace heddle
