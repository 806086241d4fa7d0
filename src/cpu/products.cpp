#include "cpu/products.h"

#include <ATen/Context.h>
#include <ATen/Parallel.h>
#include <ATen/ops/addmm_ops.h>
#include <ATen/ops/bmm_ops.h>
#include <ATen/ops/mm_ops.h>

#include <algorithm>
#include <numeric>

#include "compat/onednn.h"
#include "compat/parallel.h"
#include "compat/tensor.h"
#include "cpu/kernels.h"
#include "cpu/product_panel.h"
#include "cpu/reroute.h"

namespace heddle {
namespace {

// Sizes of products are in multiply-adds.
// oneDNN takes 12 us a call and half a millisecond to compile for a new shape, which only a large product repays.
constexpr std::int64_t kLeastForOnednn = std::int64_t{1} << 28;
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

at::Tensor multiply_in_panels(const at::Tensor& left, const at::Tensor& right, FloatMatrix addend) {
  if (right.stride(-1) != 1 && right.stride(-2) != 1) {
    return multiply_in_panels(left, right.clone(at::MemoryFormat::Contiguous), addend);
  }
  constexpr std::int64_t kWidth = ProductPanel::kMostColumns;
  at::Tensor result = result_for(left, right);
  const std::int64_t rows = result.size(-2);
  const std::int64_t columns = result.size(-1);
  const std::int64_t depth = left.size(-1);
  const std::int64_t across = divide_up(columns, kWidth);
  const std::int64_t panels = across * result.numel() / (rows * columns);
  const auto threads = std::clamp<std::int64_t>(result.numel() * depth / kLeastPerThread, 1, at::get_num_threads());
  // Panels that are too few to share evenly are cut into bands of rows, each of which packs the right matrix again.
  const std::int64_t cuts = panels >= 4 * threads ? 1 : threads / std::gcd(threads, panels);
  const std::int64_t band = divide_up(rows, cuts * ProductPanel::kTileRows) * ProductPanel::kTileRows;
  const std::int64_t tasks = panels * divide_up(rows, band);
  float* const output = result.mutable_data_ptr<float>();
  in_parallel(tasks, tasks / threads, [&](std::int64_t first, std::int64_t end) {
    for (std::int64_t task = first; task < end; ++task) {
      const std::int64_t row = task / panels * band;
      const std::int64_t index = task % panels / across;
      const std::int64_t column = task % across * kWidth;
      multiply({.left = matrix_of(left, index).from(row, 0),
                .right = matrix_of(right, index).from(0, column),
                .addend = addend.from(row, column),
                .result = output + (((index * rows) + row) * columns) + column,
                .result_stride = columns,
                .rows = std::min(band, rows - row),
                .columns = std::min(kWidth, columns - column),
                .depth = depth});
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
  if (size < kLeastForOnednn) {
    if (!addend.defined()) return multiply_small(left, right);
    return multiply_in_panels(left, right,
                              {addend.const_data_ptr<float>(), addend.dim() == 2 ? addend.stride(0) : 0, 1});
  }
  if (!at::globalContext().userEnabledMkldnn() || !can_call_mkldnn_matmul()) return std::nullopt;
  at::Tensor result = result_for(left, right);
  if (addend.defined()) result.copy_(addend);
  at::native::mkldnn_matmul(left, right, result, /*beta=*/addend.defined() ? 1 : 0, /*alpha=*/1);
  return result;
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

at::Tensor multiply_small(const at::Tensor& left, const at::Tensor& right) {
  return multiply_in_panels(left, right, {});
}

bool blas_leaves_avx512_unused() {
#ifdef __x86_64__
  return __builtin_cpu_is("amd") && __builtin_cpu_supports("avx512bw") && at::hasMKL() && at::hasMKLDNN();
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
