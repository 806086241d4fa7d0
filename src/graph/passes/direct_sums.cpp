#include <ATen/core/Reduction.h>

#include <algorithm>

#include "compat/bfloat16.h"
#include "cpu/column_sums.h"
#include "graph/passes/passes.h"
#include "graph/passes/rewriter.h"

namespace heddle::graph {
namespace {

/// Empty unless the node sums the outer dimensions of its input, as a bias's gradient does.
std::optional<Columns> summed_columns(const Graph& graph, const Node& node) {
  if (node.op->operator_name().overload_name != "dim_IntList" || !node.arguments[1].constant.isIntList())
    return std::nullopt;
  const Layout& input = graph.layout_of(operand_at(node, 0));
  const Layout& result = graph.layout_of({node.results[0]});
  const c10::DimVector dims = node.arguments[1].constant.toDimVector();
  if ((input.dtype != at::kFloat && input.dtype != at::kBFloat16) || result.dtype != input.dtype || dims.empty() ||
      !result.is_contiguous()) {
    return std::nullopt;
  }
  const auto is_summed = [&](std::int64_t dim) {
    return std::ranges::any_of(dims,
                               [&](std::int64_t each) { return each == dim || each == dim - std::ssize(input.sizes); });
  };
  Columns shape{.rows = 1, .row_stride = 0, .columns = 1, .is_bfloat16 = input.dtype == at::kBFloat16};
  for (std::int64_t dim = std::ssize(input.sizes); dim-- > 0;) {
    if (input.sizes[dim] == 1 || is_summed(dim)) continue;
    if (input.strides[dim] != shape.columns) return std::nullopt;
    shape.columns *= input.sizes[dim];
  }
  const c10::DimVector order = input.outermost_first();
  for (auto dim = order.rbegin(); dim != order.rend(); ++dim) {
    if (!is_summed(*dim)) continue;
    if (shape.rows == 1) shape.row_stride = input.strides[*dim];
    if (input.strides[*dim] != shape.rows * shape.row_stride) return std::nullopt;
    shape.rows *= input.sizes[*dim];
  }
  // The sums must stay in L1. Rows too short for a vector pay if they can be joined, or where dispatch counts.
  const bool joins = shape.row_stride == shape.columns && shape.rows % 16 == 0;
  const bool pays = shape.columns <= 4096 && (shape.columns >= 8 || joins || input.elements() <= 4096);
  return pays ? std::optional(shape) : std::nullopt;
}

bool lower_sum_of_rows(Rewriter& out, const Node& node) {
  const auto found = aten_name(node) == "sum" ? summed_columns(out.graph(), node) : std::nullopt;
  if (!found) return false;
  const auto run = [shape = *found](Addresses at) {
    std::vector<double> sums(shape.columns);
    sum_columns(shape, {at[0]}, sums.data());
    const auto store = [&](auto* result) {
      for (std::int64_t i = 0; i < shape.columns; ++i) store_rounded(result[i], static_cast<float>(sums[i]));
    };
    shape.is_bfloat16 ? store(address_as<at::BFloat16>(at, 1)) : store(address_as(at, 1));
  };
  out.replace(node, {"sum of rows", run});
  return true;
}

/// A small sum, mean or mean squared error over the last dimension or over all, as in a loss. Its time is dispatch.
bool lower_small_reduction(Rewriter& out, const Node& node) {
  constexpr std::int64_t kMostReduced = 2048;
  const std::string_view name = aten_name(node);
  const bool of_errors = name == "mse_loss";
  if ((name != "sum" && name != "mean" && !of_errors) || node.results[0] == kNoValue) return false;
  const Layout input = out.layout_of(operand_at(node, 0));
  const Layout result = out.layout_of({node.results[0]});
  const auto is_plain = [](const Layout& layout) { return layout.dtype == at::kFloat && layout.is_contiguous(); };
  if (!is_plain(input) || !is_plain(result) || input.elements() > kMostReduced) return false;
  if (of_errors) {
    const Layout target = out.layout_of(operand_at(node, 1));
    if (!is_plain(target) || target.sizes != input.sizes || result.elements() > 1) return false;
  } else if (result.elements() > 1) {
    const c10::DimVector dims = node.arguments[1].constant.toDimVector();
    if (dims.size() != 1 || (dims[0] != -1 && dims[0] != std::ssize(input.sizes) - 1)) return false;
  }
  const std::int64_t length = input.elements() / result.elements();
  const bool is_mean = of_errors ? node.arguments[2].constant.toInt() == at::Reduction::Mean : name == "mean";
  const auto run = [=, rows = result.elements()](Addresses at) {
    for (std::int64_t row = 0; row < rows; ++row) {
      double sum = 0;
      for (std::int64_t i = row * length; i < (row + 1) * length; ++i) {
        const float term = address_as(at, 0)[i] - (of_errors ? address_as(at, 1)[i] : 0);
        sum += of_errors ? term * term : term;
      }
      address_as(at, at.size() - 1)[row] = static_cast<float>(is_mean ? sum / static_cast<double>(length) : sum);
    }
  };
  out.replace(node, {"small " + std::string(name), run});
  return true;
}

}  // namespace

void call_sums_directly(Graph& graph) {
  lower_operators(graph, [](Rewriter& out, const Node& node, const Usages& /*usages*/) {
    return lower_sum_of_rows(out, node) || lower_small_reduction(out, node);
  });
}

}  // namespace heddle::graph
