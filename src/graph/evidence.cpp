#include "graph/evidence.h"

#include <ATen/ops/isclose.h>
#include <ATen/ops/view_as_real.h>

#include <algorithm>

#include "compat/operators.h"
#include "compat/storage.h"

namespace heddle::graph {
namespace {

bool is_close(const at::Tensor& first, const at::Tensor& second, double tolerance) {
  if (first.sizes() != second.sizes()) return false;
  if (first.equal(second)) return true;
  const auto largest = first.nan_to_num(0, 0, 0).abs().max().item<double>();
  return at::isclose(first, second, 0, tolerance * largest, /*equal_nan=*/true).all().item<bool>();
}

}  // namespace

void Evidence::note(const at::Tensor& tensor) {
  if (!tensor.defined() || tensor.numel() == 0) return;
  at::Tensor values = tensor.detach().cpu().resolve_conj().resolve_neg();
  if (values.is_complex()) values = at::view_as_real(values);
  const double tolerance = !values.is_floating_point() ? 0 : values.element_size() > 2 ? 1e-5 : 1e-2;
  values = values.reshape(-1);
  if (values.scalar_type() != at::kFloat) values = values.to(at::kDouble);
  constexpr std::int64_t kSampled = 4096;
  const at::Tensor sample = values.slice(0, 0, std::nullopt, (values.numel() / kSampled) | 1);
  summaries_.push_back({sample.clone(), values.abs().nansum(), tolerance});
}

bool Evidence::agrees_with(const Evidence& other) const {
  return std::ranges::equal(summaries_, other.summaries_, [](const Summary& own, const Summary& theirs) {
    return is_close(own.sample, theirs.sample, own.tolerance) && is_close(own.total, theirs.total, own.tolerance);
  });
}

void rehearse(const Routine& routine, Invocation& invocation) {
  for (const at::Tensor& argument : invocation.arguments) invocation.evidence->note(argument);
  if (routine.stand_in) routine.stand_in(invocation);
}

void poison_if_uninitialised(const c10::OperatorHandle& op, const at::Tensor& result) {
  if (leaves_memory_uninitialised(op.schema()) && result.scalar_type() != at::kBool)
    whole_of(result.storage()).fill_(0xFF);
}

}  // namespace heddle::graph
