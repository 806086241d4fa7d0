#include "logging/count_flops.h"

#include <ATen/record_function.h>
#include <c10/util/ScopeExit.h>
#include <heddle/throughput.h>

#include <atomic>

#include "compat/operator_cost.h"
#include "compat/thread_slot.h"

namespace heddle {
namespace {

using FlopCount = ThreadSlot<Slot::kFlopCount, std::shared_ptr<std::atomic<double>>>;

thread_local int counts_under_way = 0;
thread_local bool is_within_counted = false;  // one kernel may be made of others

void add_to_count(double flops) {
  if (FlopCount::current() == nullptr) return;
  std::atomic<double>& counted = **FlopCount::current();
  for (double before = counted; !counted.compare_exchange_weak(before, before + flops);) {
  }
}

std::unique_ptr<at::ObserverContext> on_start(const at::RecordFunction& call) {
  const auto count = is_within_counted ? std::nullopt : multiply_adds(call.name(), call.inputs());
  if (!count) return nullptr;
  add_to_count(2 * *count);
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
  const auto counted = std::make_shared<std::atomic<double>>(0);
  const at::CallbackHandle callback = at::addThreadLocalCallback(
      at::RecordFunctionCallback(on_start, on_end).needsInputs(true).scopes({at::RecordScope::FUNCTION}));
  ++counts_under_way;
  const auto remove = c10::make_scope_exit([&] {
    --counts_under_way;
    at::removeCallback(callback);
  });
  {
    const FlopCount slot(counted);
    work();
  }
  add_to_count(*counted);  // that of an enclosing call
  return *counted;
}

}  // namespace heddle
