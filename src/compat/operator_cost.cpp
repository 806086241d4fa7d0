#include "compat/operator_cost.h"

#include <ATen/core/Tensor.h>

#include <algorithm>
#include <vector>

namespace heddle {
namespace {

using Inputs = c10::ArrayRef<const c10::IValue>;

double count_of(const at::Tensor& tensor) { return static_cast<double>(tensor.numel()); }
double rows_of(const at::Tensor& tensor) { return count_of(tensor) / std::max<double>(tensor.size(-1), 1); }

double product_cost(const c10::IValue& left, const c10::IValue& right) {
  return count_of(left.toTensor()) * static_cast<double>(right.toTensor().dim() > 1 ? right.toTensor().size(-1) : 1);
}

/// Input, weight, bias, stride, padding, dilation, whether it is transposed.
double convolution_cost(Inputs inputs) {
  const at::Tensor& input = inputs[0].toTensor();
  const at::Tensor& weight = inputs[1].toTensor();
  double products = count_of(weight) * static_cast<double>(input.size(0));
  for (std::int64_t dim = 2; dim < input.dim(); ++dim) {
    const auto setting = [&](std::size_t index) {
      const auto values = inputs[index].toDimVector();
      return values[std::min<std::size_t>(dim - 2, values.size() - 1)];
    };
    const std::int64_t slack = input.size(dim) + (2 * setting(4)) - (setting(5) * (weight.size(dim) - 1)) - 1;
    const std::int64_t positions =
        inputs[6].toBool() ? input.size(dim) : (slack / std::max<std::int64_t>(setting(3), 1)) + 1;
    products *= static_cast<double>(positions);
  }
  return products;
}

/// Query, key, value.
double attention_cost(Inputs inputs) {
  const at::Tensor& query = inputs[0].toTensor();
  const at::Tensor& value = inputs[2].toTensor();
  return rows_of(query) * static_cast<double>(value.size(-2) * (query.size(-1) + value.size(-1)));
}

/// The input, then cuDNN's list of weights or oneDNN's two matrices.
double recurrence_cost(Inputs inputs) {
  const std::vector weights =
      inputs[1].isTensor() ? std::vector{inputs[1].toTensor(), inputs[2].toTensor()} : inputs[1].toTensorVector();
  double products = 0;
  for (const at::Tensor& weight : weights) products += weight.dim() == 2 ? count_of(weight) : 0;
  return products * rows_of(inputs[0].toTensor());
}

}  // namespace

std::optional<double> multiply_adds(std::string_view name, Inputs inputs) {
  if (!name.starts_with("aten::")) return std::nullopt;
  name.remove_prefix(6);
  if (name == "mm" || name == "bmm" || name == "mv") return product_cost(inputs[0], inputs[1]);
  if (name == "addmm" || name == "baddbmm" || name == "addmv") return product_cost(inputs[1], inputs[2]);
  if (name == "convolution" || name == "_convolution") return convolution_cost(inputs);
  if (name == "convolution_backward") {
    const auto wanted = inputs.back().toBoolList();
    return convolution_cost(inputs.slice(1)) * ((wanted.get(0) ? 1 : 0) + (wanted.get(1) ? 1 : 0));
  }
  if (name.starts_with("_scaled_dot_product_") && name.find("_math") == std::string_view::npos)
    return name.ends_with("_backward") ? 2 * attention_cost(inputs.slice(1)) : attention_cost(inputs);
  if (name == "mkldnn_rnn_layer" || name == "_cudnn_rnn") return recurrence_cost(inputs);
  if (name == "mkldnn_rnn_layer_backward" || name == "_cudnn_rnn_backward") return 2 * recurrence_cost(inputs);
  return std::nullopt;
}

}  // namespace heddle
