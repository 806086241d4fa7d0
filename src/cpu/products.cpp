#include <ATen/Context.h>
#include <ATen/ops/addmm_ops.h>
#include <ATen/ops/bmm_ops.h>
#include <ATen/ops/mm_ops.h>

#include "compat/tensor.h"
#include "cpu/kernels.h"
#include "cpu/matrix_product.h"
#include "cpu/reroute.h"

namespace heddle {
namespace {

FloatMatrix matrix_of(const at::Tensor& tensor, std::int64_t index) {
  const float* data = tensor.const_data_ptr<float>();
  for (std::int64_t dim = tensor.dim() - 3; dim >= 0; index /= tensor.size(dim--))
    data += index % tensor.size(dim) * tensor.stride(dim);
  return {data, tensor.stride(-2), tensor.stride(-1)};
}

at::Tensor multiply_in_panels(const at::Tensor& left, const at::Tensor& right, FloatMatrix addend) {
  c10::DimVector sizes(left.sizes());
  sizes.back() = right.size(-1);
  at::Tensor result = empty_on_cpu(sizes, at::kFloat);
  const std::int64_t rows = result.size(-2);
  const std::int64_t columns = result.size(-1);
  float* const output = result.mutable_data_ptr<float>();
  multiply(result.numel() / (rows * columns), [&](std::int64_t index) {
    return MatrixProduct{.left = matrix_of(left, index),
                         .right = matrix_of(right, index),
                         .addend = addend,
                         .result = output + (index * rows * columns),
                         .result_stride = columns,
                         .rows = rows,
                         .columns = columns,
                         .depth = left.size(-1)};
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
  if (!suits_tiles(dims == 3 ? left.size(0) : 1, left.size(-2), left.size(-1), right.size(-1))) return std::nullopt;
  if (!addend.defined()) return multiply_in_panels(left, right, {});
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
