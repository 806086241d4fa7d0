#include "comm/value_collectives.h"

#include <ATen/ATen.h>
#include <heddle/error.h>

#include <array>
#include <cmath>
#include <limits>

#include "base/describe.h"
#include "base/text.h"

namespace heddle {
namespace {

using detail::Leaf;

/// With the kind of device, which decides how it travels.
std::string describe_placed(const at::Tensor& tensor) {
  return tensor.is_cpu() ? describe(tensor)
                         : describe(tensor) + " on " + c10::DeviceTypeName(tensor.device().type(), true);
}

std::string describe(const detail::Leaves& leaves) {
  static constexpr std::array kKinds = {"tensor", "bool", "integer", "unsigned integer", "real number", "string"};
  std::string text;
  for (const Leaf& leaf : leaves.values) {
    if (!text.empty()) text += ", ";
    const auto* tensor = std::get_if<at::Tensor>(&leaf);
    text += tensor ? describe_placed(*tensor) : kKinds.at(leaf.index());
  }
  if (text.empty()) text = "nothing";
  return leaves.keys.empty() ? text : text + " under the keys" + leaves.keys;
}

const char* name_of(Reduce op) { return std::array{"sum", "mean", "min", "max"}.at(static_cast<std::size_t>(op)); }

at::Tensor dense_copy(const at::Tensor& tensor, c10::ScalarType dtype) {
  if (tensor.layout() != at::kStrided) {
    throw UsageError(concat("[collective] A ", tensor.layout(), " tensor cannot be sent. Call .to_dense() first."));
  }
  return at::empty(tensor.sizes(), tensor.options().dtype(dtype)).copy_(tensor.detach());
}

template <class T>
at::Tensor bytes_of(T* first, std::size_t count = 1) {
  return at::from_blob(first, {static_cast<std::int64_t>(count * sizeof(T))}, at::kByte);
}

void check_reducible(const Leaf& leaf, Reduce op) {
  if (const auto* tensor = std::get_if<at::Tensor>(&leaf)) {
    if (tensor->is_complex() && (op == Reduce::kMin || op == Reduce::kMax)) {
      throw UsageError("[all_reduce] Complex numbers have no minimum or maximum.");
    }
  } else if (std::holds_alternative<std::string>(leaf)) {
    throw UsageError("[all_reduce] A string cannot be reduced. Leave it out of the value, or broadcast it.");
  } else if (std::holds_alternative<bool>(leaf) && (op == Reduce::kSum || op == Reduce::kMean)) {
    throw UsageError(
        "[all_reduce] A bool has no sum or mean. Use Reduce::kMax for \"any\", or Reduce::kMin for \"all\".");
  } else if (op == Reduce::kMean && !std::holds_alternative<double>(leaf)) {
    throw UsageError(
        "[all_reduce] The mean of integers would be truncated. "
        "Write all_reduce(static_cast<double>(value), Reduce::kMean).");
  }
}

/// The dtype in which the ranks combine values of `dtype`.
c10::ScalarType dtype_in_transit(c10::ScalarType dtype, int ranks) {
  if (!c10::isIntegralType(dtype, /*includeBool=*/true))
    return c10::isComplexType(dtype) || dtype == at::kDouble ? dtype : at::kFloat;
  constexpr int kMostRanksFor32Bits = 1 << 15;
  return c10::elementSize(dtype) <= 2 && ranks <= kMostRanksFor32Bits ? at::kInt : at::kLong;
}

void reduce_in_place(Group& group, const at::Tensor& values, Reduce op) {
  if (!values.is_floating_point() || op == Reduce::kSum || op == Reduce::kMean) return group.all_reduce(values, op);
  // Backends differ on NaN, and a NaN on one rank must not vanish.
  const at::Tensor is_nan = values.isnan().to(at::kInt);
  group.all_reduce(is_nan, Reduce::kMax);
  group.all_reduce(values, op);
  values.masked_fill_(is_nan.to(at::kBool), std::numeric_limits<double>::quiet_NaN());
}

void reduce_leaf(Group& group, at::Tensor& tensor, Reduce op) {
  if (tensor.is_sparse()) tensor = tensor.detach().to_dense();  // as a gradient may be
  const c10::ScalarType given = tensor.scalar_type();
  const bool is_integer = c10::isIntegralType(given, /*includeBool=*/true);
  const bool divides = is_integer && op == Reduce::kMean;
  const bool counts = given == at::kBool && op == Reduce::kSum;
  const c10::ScalarType result = divides ? c10::get_default_dtype_as_scalartype() : counts ? at::kLong : given;
  const c10::ScalarType wide = dtype_in_transit(given, group.size());
  const at::Tensor own = dense_copy(tensor, given);
  tensor = result == given ? own : at::empty(own.sizes(), own.options().dtype(result));
  if (wide == result && wide == given && (op == Reduce::kSum || op == Reduce::kMean)) return group.all_reduce(own, op);

  // A part at a time, because a wide copy of a whole tensor of bytes would be several times its size.
  constexpr std::int64_t kPartElements = std::int64_t{1} << 20;
  at::Tensor overflows;
  for (std::int64_t start = 0; start < own.numel(); start += kPartElements) {
    const at::Tensor part = own.view(-1).slice(0, start, start + kPartElements).to(wide);
    reduce_in_place(group, part, divides ? Reduce::kSum : op);
    const at::Tensor target = tensor.view(-1).slice(0, start, start + kPartElements);
    target.copy_(divides ? part / group.size() : part);
    if (!is_integer || op != Reduce::kSum || counts) continue;
    const at::Tensor differs = target.to(wide).ne(part).any();
    overflows = overflows.defined() ? overflows | differs : differs;
  }
  if (overflows.defined() && overflows.item<bool>())
    throw UsageError(concat("[all_reduce] The sum does not fit in ", given, ". Pass tensor.to(torch::kLong)."));
}

template <class Number>
void reduce_leaf(Group& group, Number& number, Reduce op) {
  if constexpr (!std::same_as<Number, std::string>) {
    using Wide = decltype(+number);  // vector<bool> has no data()
    Wide result = number;
    std::vector<Wide> all(group.size());
    group.all_gather(bytes_of(all.data(), all.size()), bytes_of(&result));
    result = all.front();
    for (const Wide next : std::span(all).subspan(1)) {
      if (op == Reduce::kMin || op == Reduce::kMax) {
        if (std::isnan(next) || (op == Reduce::kMin ? next < result : next > result)) result = next;
      } else if constexpr (std::floating_point<Wide>) {
        result += next;
      } else if (__builtin_add_overflow(result, next, &result)) {
        throw UsageError("[all_reduce] The sum does not fit in 64 bits. Reduce a double instead.");
      }
    }
    number = static_cast<Number>(op == Reduce::kMean ? result / group.size() : result);
  }
}

void broadcast_leaf(Group& group, at::Tensor& tensor, int source) {
  tensor = dense_copy(tensor, tensor.scalar_type());
  group.broadcast(tensor, source);
}

template <class Number>
void broadcast_leaf(Group& group, Number& number, int source) {
  group.broadcast(bytes_of(&number), source);
}

void broadcast_leaf(Group& group, std::string& text, int source) {
  std::size_t length = text.size();
  broadcast_leaf(group, length, source);
  text.resize(length);
  group.broadcast(bytes_of(text.data(), length), source);
}

}  // namespace

void detail::throw_result_does_not_fit(const std::string& value, std::size_t bytes) {
  throw UsageError(concat("[all_reduce] The result ", value, " does not fit in the ", 8 * bytes,
                          "-bit integer that was passed. Pass a std::int64_t."));
}

void all_reduce(Group& group, detail::Leaves& leaves, Reduce op, CallSite site) {
  group.agree({std::string("all_reduce (") + name_of(op) + ") of " + describe(leaves), site, /*same_site=*/true});
  for (const Leaf& leaf : leaves.values) check_reducible(leaf, op);
  for (Leaf& leaf : leaves.values) std::visit([&](auto& value) { reduce_leaf(group, value, op); }, leaf);
}

void broadcast(Group& group, detail::Leaves& leaves, int source, CallSite site) {
  if (source < 0 || source >= group.size()) {
    throw UsageError(concat("[broadcast] There is no rank ", source, ": ranks go from 0 to ", group.size() - 1, "."));
  }
  group.agree({"broadcast from rank " + std::to_string(source) + " of " + describe(leaves), site});
  for (Leaf& leaf : leaves.values) std::visit([&](auto& value) { broadcast_leaf(group, value, source); }, leaf);
}

at::Tensor all_gather(Group& group, const at::Tensor& tensor, CallSite site) {
  if (!tensor.defined()) throw UsageError("[all_gather] The tensor is undefined.");
  group.agree({"all_gather of " + describe_placed(tensor), site, /*same_site=*/true});
  std::vector<std::int64_t> sizes = tensor.sizes().vec();
  sizes.insert(sizes.begin(), group.size());
  const at::Tensor own = dense_copy(tensor, tensor.scalar_type());
  at::Tensor all = at::empty(sizes, own.options());
  group.all_gather(all, own);
  return all;
}

std::string total_size_of(std::span<const at::Tensor> tensors) {
  std::size_t bytes = 0;
  for (const at::Tensor& tensor : tensors) bytes += tensor.numel() * tensor.element_size();
  const std::size_t on_host = std::ranges::count_if(tensors, &at::Tensor::is_cpu);
  return std::to_string(tensors.size()) + " tensors of " + std::to_string(bytes) + " bytes" +
         (on_host < tensors.size() ? ", " + std::to_string(on_host) + " of them on the CPU" : "");
}

}  // namespace heddle
