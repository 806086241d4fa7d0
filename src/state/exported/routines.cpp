#include "state/exported/routines.h"

#include <ATen/autocast_mode.h>
#include <c10/util/ScopeExit.h>
#include <heddle/error.h>
#include <heddle/recompute.h>

#include <cmath>
#include <stdexcept>
#include <utility>

#include "compat/dispatch_keys.h"
#include "compat/storage.h"
#include "precision/default_dtype.h"
#include "state/exported/constants.h"

namespace heddle::exported {
namespace {

using graph::Invocation;

c10::ScalarType common_dtype(const DtypeMatch& match, const std::vector<at::Tensor>& tensors) {
  c10::ScalarType dtype = tensors[match.anchor.value_or(0)].scalar_type();
  if (match.anchor) return dtype;
  for (const at::Tensor& tensor : tensors) {
    if (!match.exported) dtype = c10::promoteTypes(dtype, tensor.scalar_type());
    if (dtype == match.exported) dtype = tensor.scalar_type();
  }
  return dtype;
}

}  // namespace

graph::Routine arithmetic(const pt2::Function& function) {
  const auto run = [&function](Invocation& call) {
    c10::SmallVector<pt2::Number, 4> numbers;
    for (const at::Tensor& argument : call.arguments) numbers.push_back(number_of(unwrap_number(argument)));
    try {
      call.results = {wrap_number(scalar_of(function.apply({numbers.data(), numbers.size()})))};
    } catch (const std::domain_error& error) {
      throw UsageError(concat("[ExportedModule] With these inputs, ", error.what(), "."));
    }
  };
  return {std::string(function.name), run};
}

graph::Routine plain(Region region) {
  return {"region",
          [region = std::move(region)](Invocation& call) { call.results = region->run(std::move(call.arguments)); }};
}

graph::Routine with_grad_mode(bool on, Region region) {
  return {"set_grad_enabled", [on, region = std::move(region)](Invocation& call) {
            const at::AutoGradMode mode(on);
            call.results = region->run(std::move(call.arguments));
          }};
}

graph::Routine with_autocast(c10::DeviceType device, bool on, std::optional<c10::ScalarType> dtype, Region region) {
  return {"autocast", [device, on, dtype, region = std::move(region)](Invocation& call) {
            namespace autocast = at::autocast;
            const auto restore = c10::make_scope_exit([device, was_on = autocast::is_autocast_enabled(device),
                                                       outer = autocast::get_autocast_dtype(device),
                                                       was_caching = autocast::is_autocast_cache_enabled()] {
              autocast::set_autocast_enabled(device, was_on);
              autocast::set_autocast_dtype(device, outer);
              autocast::set_autocast_cache_enabled(was_caching);
            });
            autocast::set_autocast_enabled(device, on);
            if (dtype) autocast::set_autocast_dtype(device, *dtype);
            autocast::set_autocast_cache_enabled(false);  // it may hold casts to another dtype
            call.results = region->run(std::move(call.arguments));
          }};
}

graph::Routine branch(Region if_true, Region if_false) {
  return {"cond", [if_true = std::move(if_true), if_false = std::move(if_false)](Invocation& call) {
            const at::Tensor& condition = call.arguments[0];
            const bool holds =
                is_wrapped_number(condition) ? unwrap_number(condition).toBool() : condition.is_nonzero();
            call.results = (holds ? if_true : if_false)->run({call.arguments.begin() + 1, call.arguments.end()});
          }};
}

graph::Routine recomputed(Region region, std::vector<Replayed> arguments) {
  const auto run = [region = std::move(region), ways = std::move(arguments)](Invocation& call) {
    if (!at::GradMode::is_enabled()) return void(call.results = region->run(std::move(call.arguments)));
    const auto protect = [](const at::Tensor& tensor, Replayed way) {
      return way == Replayed::kFromCopy ? tensor.clone() : tensor;
    };
    std::vector<at::Tensor> activations;
    std::vector<at::Tensor> kept(ways.size());
    for (std::size_t i = 0; i < ways.size(); ++i)
      (ways[i] == Replayed::kAsItIs ? kept[i] : activations.emplace_back()) = protect(call.arguments[i], ways[i]);
    const auto replay = [region, ways, kept, protect](const std::vector<at::Tensor>& saved) {
      std::vector<at::Tensor> inputs = kept;
      for (std::size_t i = 0, next = 0; i < ways.size(); ++i) {
        if (ways[i] != Replayed::kAsItIs) inputs[i] = protect(saved[next++], ways[i]);
      }
      region->run(std::move(inputs));
    };
    detail::run_recomputed([&] { call.results = region->run(call.arguments); }, replay, activations);
  };
  return {"recompute", run};
}

graph::Routine within_range(const c10::Scalar& number, std::optional<c10::ScalarType> dtype) {
  return {"within range", [number, dtype](Invocation& call) {
            const c10::ScalarType of_filled = !call.arguments.empty()    ? call.arguments[0].scalar_type()
                                              : number.isFloatingPoint() ? thread_default_dtype().value_or(at::kFloat)
                                                                         : at::kLong;
            const double most = largest_value_of(dtype.value_or(of_filled));
            const bool fits = std::abs(number.toDouble()) <= most;
            call.results = {wrap_number(fits ? number : std::copysign(most, number.toDouble()))};
          }};
}

graph::Routine without_autocast() {
  return {"no autocast", [](Invocation& call) {
            const NoAutocastGuard off;
            call.run_body();
          }};
}

graph::Routine match_dtypes(DtypeMatch match) {
  return {"match dtypes", [match = std::move(match)](Invocation& call) {
            const c10::ScalarType dtype = common_dtype(match, call.arguments);
            call.results = std::move(call.arguments);
            for (std::size_t i = 0; i < call.results.size(); ++i) {
              at::Tensor& tensor = call.results[i];
              if (tensor.scalar_type() == dtype) continue;
              const double most = largest_value_of(dtype);
              if (match.saturates[i] && most < largest_value_of(tensor.scalar_type()))
                tensor = tensor.clamp(-most, most).where(tensor.isfinite(), tensor);
              tensor = tensor.to(dtype);
            }
          }};
}

}  // namespace heddle::exported
