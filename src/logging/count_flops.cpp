#include "logging/count_flops.h"

#include <ATen/record_function.h>
#include <c10/util/ScopeExit.h>
#include <heddle/throughput.h>

#include <atomic>

#include "compat/operator_cost.h"

namespace heddle {
namespace {

std::atomic<double> counted = 0;
thread_local int counts_under_way = 0;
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

bool is_counting_flops() { return counts_under_way > 0; }

double count_flops(const std::function<void()>& work) {
  const double before = counted;
  const at::CallbackHandle callback = at::addThreadLocalCallback(
      at::RecordFunctionCallback(on_start, on_end).needsInputs(true).scopes({at::RecordScope::FUNCTION}));
  ++counts_under_way;
  const auto remove = c10::make_scope_exit([&] {
    --counts_under_way;
    at::removeCallback(callback);
  });
  work();
  return counted - before;
}

}  // namespace heddle
