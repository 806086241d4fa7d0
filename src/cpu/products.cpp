#include "cpu/products.h"

#include <ATen/Context.h>
#include <ATen/Parallel.h>
#include <ATen/ops/addmm_ops.h>
#include <ATen/ops/bmm_ops.h>
#include <ATen/ops/mm_ops.h>

#include <algorithm>
#include <numeric>

#include "compat/parallel.h"
#include "compat/tensor.h"
#include "cpu/kernels.h"
#include "cpu/product_panel.h"
#include "cpu/reroute.h"

namespace heddle {
namespace {

// Sizes of products are in multiply-adds.
constexpr std::int64_t kLeastForWidePanels = std::int64_t{1} << 28;
constexpr std::int64_t kLeastPerThread = std::int64_t{1} << 19;
constexpr std::int64_t kTiny = std::int64_t{1} << 14;

std::int64_t divide_up(std::int64_t value, std::int64_t divisor) { return (value + divisor - 1) / divisor; }

FloatMatrix matrix_of(const at::Tensor& tensor, std::int64_t index) {
  const float* data = tensor.const_data_ptr<float>();
  for (std::int64_t dim = tensor.dim() - 3; dim >= 0; index /= tensor.size(dim--))
    data += index % tensor.size(dim) * tensor.stride(dim);
  return {data, tensor.stride(-2), tensor.stride(-1)};
}

at::Tensor result_for(const at::Tensor& left, const at::Tensor& right) {
  c10::DimVector sizes(left.sizes());
  sizes.back() = right.size(-1);
  return empty_on_cpu(sizes, at::kFloat);
}

/// The size of the panels into which each of `count` results is cut.
struct Cut {
  std::int64_t rows;
  std::int64_t columns;
};

std::int64_t part_of(std::int64_t length, std::int64_t parts, std::int64_t tile) {
  return divide_up(length, parts * tile) * tile;
}

Cut narrow_cut(std::int64_t count, std::int64_t rows, std::int64_t columns, std::int64_t threads) {
  const std::int64_t panels = count * divide_up(columns, ProductPanel::kTileColumns);
  // Panels that are too few to share evenly are cut into bands of rows, each of which packs the right matrix again.
  const std::int64_t down = panels >= 4 * threads ? 1 : threads / std::gcd(threads, panels);
  return {part_of(rows, down, ProductPanel::kTileRows), ProductPanel::kTileColumns};
}

/// Each panel packs its parts of both matrices, so panels are as large and as square as an even share allows.
Cut wide_cut(std::int64_t count, std::int64_t rows, std::int64_t columns, std::int64_t threads) {
  std::int64_t down = divide_up(rows, WidePanel::kMostRows);
  std::int64_t across = 1;
  while (count * down * across % threads != 0 && count * down * across < 8 * threads)
    ++(rows / down > columns / across ? down : across);
  return {part_of(rows, down, ProductPanel::kTileRows), part_of(columns, across, ProductPanel::kTileColumns)};
}

at::Tensor multiply_in_panels(const at::Tensor& left, const at::Tensor& right, FloatMatrix addend) {
  if (right.stride(-1) != 1 && right.stride(-2) != 1) {
    return multiply_in_panels(left, right.clone(at::MemoryFormat::Contiguous), addend);
  }
  at::Tensor result = result_for(left, right);
  const std::int64_t rows = result.size(-2);
  const std::int64_t columns = result.size(-1);
  const std::int64_t depth = left.size(-1);
  const std::int64_t count = result.numel() / (rows * columns);
  const auto threads = std::clamp<std::int64_t>(result.numel() * depth / kLeastPerThread, 1, at::get_num_threads());
  const bool is_wide = rows * depth * columns >= kLeastForWidePanels && rows > ProductPanel::kFewRows &&
                       columns > 2 * ProductPanel::kTileColumns;
  const Cut cut = is_wide ? wide_cut(count, rows, columns, threads) : narrow_cut(count, rows, columns, threads);
  const std::int64_t across = divide_up(columns, cut.columns);
  const std::int64_t tasks = count * across * divide_up(rows, cut.rows);
  float* const output = result.mutable_data_ptr<float>();
  in_parallel(tasks, tasks / threads, [&](std::int64_t first, std::int64_t end) {
    const at::Tensor scratch = is_wide ? empty_on_cpu({WidePanel::kScratchFloats}, at::kFloat) : at::Tensor();
    for (std::int64_t task = first; task < end; ++task) {
      const std::int64_t row = task / (count * across) * cut.rows;
      const std::int64_t index = task / across % count;
      const std::int64_t column = task % across * cut.columns;
      const ProductPanel panel{.left = matrix_of(left, index).from(row, 0),
                               .right = matrix_of(right, index).from(0, column),
                               .addend = addend.from(row, column),
                               .result = output + (((index * rows) + row) * columns) + column,
                               .result_stride = columns,
                               .rows = std::min(cut.rows, rows - row),
                               .columns = std::min(cut.columns, columns - column),
                               .depth = depth};
      is_wide ? multiply_wide(panel, scratch.mutable_data_ptr<float>()) : multiply_narrow(panel);
    }
  });
  return result;
}

bool is_operand(const at::Tensor& tensor, int dims) {
  return tensor.dim() == dims && tensor.scalar_type() == at::kFloat && tensor.numel() > 0;
}

/// `addend`, if defined, is one row or as many as the result has.
std::optional<at::Tensor> product(const at::Tensor& left, const at::Tensor& right, const at::Tensor& addend, int dims) {
  if (!is_operand(left, dims) || !is_operand(right, dims) || left.size(-1) != right.size(-2) ||
      (dims == 3 && left.size(0) != right.size(0))) {
    return std::nullopt;
  }
  const auto [rows, depth, columns] = std::array{left.size(-2), left.size(-1), right.size(-1)};
  const std::int64_t size = rows * depth * columns;
  // Nearly a product with a vector, or a few long dot products: MKL has kernels for those.
  if (size > kTiny && (std::min(rows, columns) < 8 || depth > 4 * rows * columns)) return std::nullopt;
  if (!addend.defined()) return multiply_floats(left, right);
  return multiply_in_panels(left, right, {addend.const_data_ptr<float>(), addend.dim() == 2 ? addend.stride(0) : 0, 1});
}

std::optional<at::Tensor> mm(const at::Tensor& left, const at::Tensor& right) { return product(left, right, {}, 2); }
std::optional<at::Tensor> bmm(const at::Tensor& left, const at::Tensor& right) { return product(left, right, {}, 3); }

std::optional<at::Tensor> addmm(const at::Tensor& addend, const at::Tensor& left, const at::Tensor& right,
                                const at::Scalar& beta, const at::Scalar& alpha) {
  if (left.dim() != 2 || right.dim() != 2 || !beta.equal(1) || !alpha.equal(1)) return std::nullopt;
  const bool has_rows = is_operand(addend, 1) || (is_operand(addend, 2) && addend.size(0) == left.size(0));
  if (!has_rows || addend.size(-1) != right.size(1) || addend.stride(-1) != 1) return std::nullopt;
  return product(left, right, addend, 2);
}

}  // namespace

at::Tensor multiply_floats(const at::Tensor& left, const at::Tensor& right) {
  return multiply_in_panels(left, right, {});
}

bool blas_leaves_avx512_unused() {
#ifdef __x86_64__
  return __builtin_cpu_is("amd") && __builtin_cpu_supports("avx512bw") && at::hasMKL();
#else
  return false;
#endif
}

void reroute_products() {
  reroute<aten_ops::mm, Tuning::kProducts, &mm>();
  reroute<aten_ops::bmm, Tuning::kProducts, &bmm>();
  reroute<aten_ops::addmm, Tuning::kProducts, &addmm>();
}

}  // namespace heddle
