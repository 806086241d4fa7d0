#include <ATen/record_function.h>
#include <c10/util/ScopeExit.h>
#include <heddle/throughput.h>

#include <atomic>

#include "compat/operator_cost.h"

namespace heddle {
namespace {

std::atomic<double> counted = 0;
thread_local bool is_within_counted = false;  // one kernel may be made of others

std::unique_ptr<at::ObserverContext> on_start(const at::RecordFunction& call) {
  const auto count = is_within_counted ? std::nullopt : multiply_adds(call.name(), call.inputs());
  if (!count) return nullptr;
  for (double before = counted; !counted.compare_exchange_weak(before, before + (2 * *count));) {
  }
  is_within_counted = true;
  struct Counted : at::ObserverContext {};
  return std::make_unique<Counted>();
}

void on_end(const at::RecordFunction& /*call*/, at::ObserverContext* context) {
  if (context != nullptr) is_within_counted = false;
}

}  // namespace

double count_flops(const std::function<void()>& work) {
  const double before = counted;
  const at::CallbackHandle callback = at::addThreadLocalCallback(
      at::RecordFunctionCallback(on_start, on_end).needsInputs(true).scopes({at::RecordScope::FUNCTION}));
  const auto remove = c10::make_scope_exit([&] { at::removeCallback(callback); });
  work();
  return counted - before;
}

}  // namespace heddle
