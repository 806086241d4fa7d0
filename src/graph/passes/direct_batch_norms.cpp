// In training, a batch norm becomes a kernel for its sums and a few elementwise operators, which can fuse with those
// that follow.

#include "cpu/column_sums.h"
#include "graph/passes/passes.h"
#include "graph/passes/rewriter.h"

namespace heddle::graph {
namespace {

/// Reads the input and the gain. Writes the mean, the scale, the scale times the gain, and the running statistics.
Kernel moments_kernel(Columns shape, double momentum, double epsilon) {
  const auto run = [=, zeros = std::vector<float>(shape.columns)](Addresses at) {
    const float* gain = address_as(at, 1);
    const auto [mean, scale, factor, mean_so_far, variance_so_far] =
        std::array{address_as(at, 2), address_as(at, 3), address_as(at, 4), address_as(at, 5), address_as(at, 6)};
    std::vector<double> sums(2 * shape.columns);
    sum_columns(shape, {at[0], at[0], zeros.data()}, sums.data());
    const auto count = static_cast<double>(shape.rows);
    for (std::int64_t i = 0; i < shape.columns; ++i) {
      const Moments moments(sums[i], sums[shape.columns + i], count);
      mean[i] = static_cast<float>(moments.mean);
      scale[i] = moments.scale(epsilon);
      factor[i] = gain != nullptr ? scale[i] * gain[i] : scale[i];
      if (mean_so_far != nullptr) moments.blend_into(mean_so_far[i], variance_so_far[i], momentum);
    }
  };
  return {"batch norm's moments", run};
}

/// Reads the output's gradient, the input, the gain, the mean and the scale. Writes the gradients of gain and shift,
/// and the input's as three factors: of the output's gradient, of the centred input, and of 1.
Kernel slopes_kernel(Columns shape) {
  const auto run = [=](Addresses at) {
    const auto [gain, scale, of_gain, of_shift, factors] =
        std::array{address_as(at, 2), address_as(at, 4), address_as(at, 5), address_as(at, 6), address_as(at, 7)};
    std::vector<double> sums(2 * shape.columns);
    sum_columns(shape, {at[0], at[1], address_as(at, 3)}, sums.data());
    const double share = 1 / static_cast<double>(shape.rows);
    for (std::int64_t i = 0; i < shape.columns; ++i) {
      const double along_output = sums[shape.columns + i] * scale[i];
      const float factor = gain != nullptr ? scale[i] * gain[i] : scale[i];
      if (of_gain != nullptr) of_gain[i] = static_cast<float>(along_output);
      if (of_shift != nullptr) of_shift[i] = static_cast<float>(sums[i]);
      factors[i] = factor;
      factors[shape.columns + i] = static_cast<float>(-factor * along_output * share * scale[i]);
      factors[(2 * shape.columns) + i] = static_cast<float>(-factor * sums[i] * share);
    }
  };
  return {"batch norm's slopes", run};
}

class BatchNormLowering {
 public:
  BatchNormLowering(Rewriter& out, const Node& node)
      : out_(out),
        node_(node),
        is_backward_(aten_name(node) != "native_batch_norm"),
        input_(operand_at(node, is_backward_ ? 1 : 0)),
        maps_(out.layout_of(input_)) {}

  [[nodiscard]] bool is_possible() const {
    const std::size_t maps = is_backward_ ? 2 : 1;
    const std::size_t training = is_backward_ ? 7 : 5;
    if ((maps_.dtype != at::kFloat && maps_.dtype != at::kBFloat16) || !node_.arguments[training].constant.toBool())
      return false;
    const auto fits = [&](const Operand& operand, bool is_map) {
      if (operand.value == kNoValue) return true;
      const Layout layout = out_.layout_of(operand);
      return is_map ? layout.dtype == maps_.dtype && layout.sizes == maps_.sizes && layout.is_channels_last()
                    : layout.dtype == at::kFloat && layout.sizes.size() == 1 && layout.is_contiguous();
    };
    for (std::size_t i = 0; i < training; ++i) {
      if (!fits(operand_at(node_, i), i < maps)) return false;
    }
    for (std::size_t i = 0; i < node_.results.size(); ++i) {
      if (!fits({node_.results[i]}, i == 0)) return false;
    }
    const auto is_given = [&](std::size_t position) { return operand_at(node_, position).value != kNoValue; };
    return maps_.sizes[1] >= kLeastChannels && (is_backward_ ? is_given(5) && is_given(6) : is_given(3) == is_given(4));
  }

  void emit() { is_backward_ ? emit_backward() : emit_forward(); }

 private:
  static constexpr std::int64_t kLeastChannels = 4;

  [[nodiscard]] Columns columns() const {
    return {maps_.elements() / maps_.sizes[1], maps_.sizes[1], maps_.sizes[1], maps_.dtype == at::kBFloat16};
  }

  /// One of the vectors that follow each other in `vectors`, in a shape that broadcasts to the maps.
  [[nodiscard]] Argument per_channel(const Operand& vectors, std::int64_t which = 0) const {
    std::vector<std::int64_t> sizes(maps_.sizes.size(), 1);
    sizes[1] = maps_.sizes[1];
    Layout layout = Layout::contiguous(at::kFloat, sizes);
    layout.offset = out_.layout_of(vectors).offset + (which * layout.bytes());
    return tensor_argument({vectors.value, std::move(layout)});
  }

  /// In fp32. The result is rounded into `last`, if that is given.
  Argument compute(std::string_view name, std::vector<Argument> arguments, ValueId last = kNoValue) {
    Layout layout = maps_.channels_last();
    layout.dtype = at::kFloat;
    const ValueId result = last != kNoValue && maps_.dtype == at::kFloat ? last : out_.add_value(std::move(layout));
    if (name != "mul.Tensor") arguments.push_back(constant_argument(1));
    out_.call(name, std::move(arguments), result);
    if (last != kNoValue && last != result) {
      const Argument none = constant_argument({});
      out_.call(
          "_to_copy",
          {tensor_argument({result}), constant_argument(maps_.dtype), none, none, none, constant_argument(false), none},
          last);
    }
    return tensor_argument({result});
  }

  void emit_forward() {
    const auto [output, mean, scale] = std::array{node_.results[0], node_.results[1], node_.results[2]};
    const ValueId factor = out_.add_value(Layout::contiguous(at::kFloat, {maps_.sizes[1]}));
    out_.launch(
        moments_kernel(columns(), node_.arguments[6].constant.toDouble(), node_.arguments[7].constant.toDouble()),
        {input_, operand_at(node_, 1)}, {{mean}, {scale}, {factor}, operand_at(node_, 3), operand_at(node_, 4)},
        {mean, scale, factor});
    const Argument centred = compute("sub.Tensor", {tensor_argument(input_), per_channel({mean})});
    if (const Operand& shift = operand_at(node_, 2); shift.value != kNoValue) {
      compute("addcmul", {per_channel(shift), centred, per_channel({factor})}, output);
    } else {
      compute("mul.Tensor", {centred, per_channel({factor})}, output);
    }
  }

  void emit_backward() {
    const auto [of_input, of_gain, of_shift] = std::array{node_.results[0], node_.results[1], node_.results[2]};
    const Operand& gradient = operand_at(node_, 0);
    const Operand& mean = operand_at(node_, 5);
    const ValueId factors = out_.add_value(Layout::contiguous(at::kFloat, {3, maps_.sizes[1]}));
    out_.launch(slopes_kernel(columns()), {gradient, input_, operand_at(node_, 2), mean, operand_at(node_, 6)},
                {{of_gain}, {of_shift}, {factors}}, {of_gain, of_shift, factors});
    if (of_input == kNoValue) return;
    const Argument centred = compute("sub.Tensor", {tensor_argument(input_), per_channel(mean)});
    const Argument rest = compute("addcmul", {per_channel({factors}, 2), centred, per_channel({factors}, 1)});
    compute("addcmul", {rest, tensor_argument(gradient), per_channel({factors})}, of_input);
  }

  Rewriter& out_;
  const Node& node_;
  bool is_backward_;
  Operand input_;
  Layout maps_;
};

}  // namespace

void call_batch_norms_directly(Graph& graph) {
  lower_operators(graph, [](Rewriter& out, const Node& node, const Usages& /*usages*/) {
    if (aten_name(node) != "native_batch_norm" && aten_name(node) != "native_batch_norm_backward") return false;
    BatchNormLowering lowering(out, node);
    if (!lowering.is_possible()) return false;
    lowering.emit();
    return true;
  });
}

}  // namespace heddle::graph
