#include "state/exported/operator_call.h"

#include <ATen/core/jit_type.h>

#include <algorithm>
#include <cmath>
#include <map>

#include "compat/operator_watch.h"
#include "compat/operators.h"
#include "state/exported/constants.h"
#include "state/exported/routines.h"

namespace heddle::exported {
namespace {

using Kind = graph::Argument::Kind;

bool is_among(std::string_view name, std::initializer_list<std::string_view> names) {
  return std::ranges::find(names, name) != names.end();
}

class OperatorCall {
 public:
  OperatorCall(const pt2::Node& source, const c10::OperatorHandle& op, const Context& context, Builder& builder)
      : source_(source),
        op_(op),
        schema_(op.schema()),
        context_(context),
        setting_(context.setting),
        builder_(builder) {}

  void add() && {
    for (const auto& [name, given] : source_.inputs) {
      if (!schema_.argumentIndexWithName(name)) refuse(concat("the argument ", name, ", which this LibTorch's lacks"));
    }
    for (const c10::Argument& formal : schema_.arguments()) {
      arguments_.push_back(argument_for(formal));
      arguments_.back().is_written = is_written(formal);
    }
    if (is_skipped_write()) return;
    set_mode();
    const bool is_autocast_call = setting_.has_autocast && is_autocast(op_, setting_.device);
    // `lerp` is the one pointwise operator that does not promote.
    const bool promotes = is_pointwise(op_) && !schema_.name().starts_with("aten::lerp");
    if (!setting_.dtypes.empty() || (setting_.has_autocast && !is_autocast_call && !promotes)) match_operands();
    if (!setting_.dtypes.empty() || setting_.has_autocast) limit_fills();

    bool has_activation = false;
    for_each_operand([&](const graph::Operand& operand, std::size_t /*position*/) {
      has_activation = has_activation || builder_.facts_of(operand).is_activation;
    });
    // Models turn autocast off around positions, whose large whole numbers it would round. An export without autocast
    // has no trace of that.
    if (is_autocast_call && !has_activation && !context_.in_autocast_region)
      builder_.call(without_autocast(), {}, {}, /*body=*/1);
    builder_.add_node({.op = operator_to_call(),
                       .arguments = std::move(arguments_),
                       .results = schema_.returns().empty() ? std::vector<graph::ValueId>()
                                                            : builder_.add_results(source_, has_activation)});
  }

 private:
  [[noreturn]] void refuse(const std::string& what) const {
    checkpoint::malformed("it calls ", source_.target, " with ", what);
  }

  template <class Visit>
  void for_each_operand(const Visit& visit) {
    for (std::size_t position = 0; position < arguments_.size(); ++position) {
      for (graph::Operand& operand : arguments_[position].operands) visit(operand, position);
    }
  }

  graph::Operand number_for(const pt2::Argument& given, const c10::TypePtr& type) {
    graph::Operand number = builder_.operand_for(given);
    if (given.is_none() || builder_.facts_of(number).is_tensor) refuse("something else where a number belongs");
    if (type->kind() != c10::TypeKind::FloatType) return number;
    const graph::ValueId real = builder_.add_value({});
    builder_.call(arithmetic(*pt2::function_named("float")), {number}, {real});
    return {real};
  }

  /// Empty if all of it is constant.
  std::optional<graph::Argument> variable_for(const pt2::Argument& given, const c10::TypePtr& type) {
    using enum c10::TypeKind;
    if (type->kind() == TensorType) return graph::Argument{Kind::kTensor, {}, {builder_.operand_for(given)}};
    const bool takes_list = type->kind() == ListType;
    const c10::TypePtr element = takes_list ? type->containedType(0) : type;
    const bool has_tensors = plain_type_of(element)->kind() == TensorType;
    bool is_variable = has_tensors;
    pt2::for_each_reference(given, [&](const pt2::Reference&) { is_variable = true; });
    if (!is_variable) return {};
    const auto* items = given.as<pt2::Argument::List>();
    const auto kind = element->kind();
    const bool has_numbers = kind == IntType || kind == SymIntType || kind == FloatType || kind == NumberType ||
                             kind == BoolType || kind == SymBoolType;
    if (takes_list != (items != nullptr) || !(has_tensors || has_numbers)) refuse("a value of the wrong type");
    if (!takes_list) return graph::Argument{Kind::kNumber, {}, {number_for(given, type)}};
    graph::Argument list{!has_tensors ? Kind::kNumbers : kind == TensorType ? Kind::kTensors : Kind::kOptionalTensors};
    if (!has_tensors) list.constant = empty_list_of(element);
    for (const pt2::Argument& item : *items)
      list.operands.push_back(has_tensors ? builder_.operand_for(item) : number_for(item, element));
    return list;
  }

  graph::Argument argument_for(const c10::Argument& formal) {
    const auto found = std::ranges::find(source_.inputs, formal.name(), &std::pair<std::string, pt2::Argument>::first);
    const bool is_left_out = found == source_.inputs.end() || found->second.is_none();
    const pt2::Program& program = context_.resolved.program;
    if (is_left_out && formal.name() == "device" && !schema_.argumentIndexWithName("self"))
      return {Kind::kConstant, device_for(/*was_on_cpu=*/true, program, setting_)};
    if (found == source_.inputs.end() || (formal.name() == "pin_memory" && formal.default_value())) {
      if (!formal.default_value()) refuse("no " + formal.name());
      return {Kind::kConstant, *formal.default_value()};
    }
    const c10::TypePtr type = plain_type_of(formal.real_type());
    if (is_left_out && type != formal.real_type()) return {};
    pt2::Argument given = found->second;
    // As in `conv2d(..., stride=2)`.
    if (type->kind() == c10::TypeKind::ListType && !given.as<pt2::Argument::List>() && formal.N())
      given = {pt2::Argument::List(*formal.N(), found->second)};
    if (auto variable = variable_for(given, type)) return std::move(*variable);

    // A view in another dtype takes the bits as they are.
    auto constant = constant_of(given, type, program, schema_.name() == "aten::view" ? Setting() : setting_);
    if (!constant) refuse(concat("a ", formal.name(), " that is no ", type->str()));
    return {Kind::kConstant, std::move(*constant)};
  }

  /// The export has `finfo(scores.dtype).min` as a number, which overflows if the scores now have a narrower dtype.
  void limit_fills() {
    std::vector<graph::Operand> filled;
    for_each_operand([&](const graph::Operand& operand, std::size_t /*position*/) {
      const auto dtype = builder_.facts_of(operand).dtype;
      if (filled.empty() && dtype && dtype != at::kBool) filled.push_back(operand);
    });
    const auto chosen = schema_.argumentIndexWithName("dtype");
    const auto dtype = chosen ? arguments_[*chosen].constant.toOptional<c10::ScalarType>() : std::nullopt;
    for (std::size_t position = 0; position < arguments_.size(); ++position) {
      const c10::IValue& number = arguments_[position].constant;
      const bool fills = is_among(schema_.arguments()[position].name(), {"value", "fill_value", "min", "max"}) ||
                         is_among(schema_.name(), {"aten::where", "aten::scalar_tensor"});
      if (!fills || !(number.isDouble() || number.isInt()) || schema_.name().starts_with("aten::addc")) continue;
      const double size = std::abs(number.toScalar().toDouble());
      if (!std::isfinite(size) || size <= largest_value_of(at::kHalf)) continue;
      const graph::ValueId limited = builder_.add_value({});
      builder_.call(within_range(number.toScalar(), dtype), filled, {limited});
      arguments_[position] = {Kind::kNumber, {}, {{limited}}};
    }
  }

  /// Python leaves out a `contiguous()` that does nothing in the export. With other strides `view` would then fail.
  [[nodiscard]] c10::OperatorHandle operator_to_call() const {
    const auto is_written_through = [&](const pt2::Argument& output) {
      return context_.resolved.writes.reach(builder_.source(), output);
    };
    if (source_.target != "torch.ops.aten.view.default" || std::ranges::any_of(source_.outputs, is_written_through))
      return op_;
    return reshape_operator();
  }

  bool is_skipped_write() {
    if (arguments_.empty() || !arguments_[0].is_written || arguments_[0].kind != Kind::kTensor) return false;
    const graph::Operand& self = arguments_[0].operands[0];
    const auto weight = builder_.facts_of(self).weight;
    if (!weight || !skips_write(*weight, context_)) return false;
    for (const pt2::Argument& output : source_.outputs)
      pt2::for_each_reference(output, [&](const pt2::Reference& name) { builder_.bind(name, self.value); });
    return true;
  }

  void set_mode() {
    ModeFindings& modes = context_.modes;
    const auto position = mode_position(schema_);
    if (!position) {
      modes.has_evaluation = modes.has_evaluation || schema_.name().ends_with("_no_training");
      if (context_.is_training() || !draws_random_numbers(op_)) return;
      const std::string& path = context_.resolved.modules.path_of(context_.module);
      modes.left_on.insert(concat("draws with ", schema_.name(), path.empty() ? "" : " in ", path));
      return;
    }
    // A normalisation without running statistics uses the batch's in either mode.
    const auto statistics = schema_.argumentIndexWithName("running_mean");
    if (schema_.argumentIndexWithName("eps") && (!statistics || arguments_[*statistics].operands.empty())) return;
    graph::Argument& mode = arguments_[*position];
    const bool is_rate = schema_.arguments()[*position].name() == "dropout_p";
    const bool is_on = !mode.constant.isScalar() || mode.constant.toScalar().toBool();
    modes.has_training = modes.has_training || is_on;
    modes.has_evaluation = modes.has_evaluation || (!is_on && !is_rate);
    if (!context_.is_training()) mode = {Kind::kConstant, is_rate ? c10::IValue(0.0) : c10::IValue(false)};
  }

  /// Python's model would cast to its weights' dtype where the export has cast to a fixed one, or to none.
  void match_operands() {
    if (needs_no_values(schema_)) return;
    struct Group {
      std::vector<graph::Operand*> operands;
      std::optional<std::size_t> written;
      std::optional<std::size_t> weight;
    };
    std::map<c10::ScalarType, Group> groups;
    for_each_operand([&](graph::Operand& operand, std::size_t position) {
      const Facts& facts = builder_.facts_of(operand);
      if (!facts.dtype || !c10::isFloatingType(*facts.dtype)) return;
      Group& group = groups[*facts.dtype];
      const bool is_constant =
          facts.weight && context_.resolved.program.inputs[*facts.weight].role == pt2::Input::Role::kConstant;
      if (arguments_[position].is_written || is_running_statistic(schema_.arguments()[position])) {
        if (group.written) return;  // a cast would take the write
        group.written = group.operands.size();
      }
      if (facts.weight && !is_constant) group.weight = group.operands.size();
      group.operands.push_back(&operand);
    });
    const bool is_cast = !setting_.dtypes.empty();
    for (const auto& [dtype, group] : groups) {
      // Under autocast, a layer's operator takes mixed dtypes as it does in Python.
      if (group.operands.size() < 2 || (!is_cast && group.weight)) continue;
      DtypeMatch match{group.written ? group.written : group.weight, is_cast ? std::optional(dtype) : std::nullopt, {}};
      std::vector<graph::Operand> given;
      std::vector<graph::ValueId> matched;
      for (graph::Operand* operand : group.operands) {
        const Facts facts = builder_.facts_of(*operand);
        match.saturates.push_back(!facts.is_activation);
        given.push_back(*operand);
        operand->value = matched.emplace_back(builder_.add_value(facts));
      }
      builder_.call(match_dtypes(std::move(match)), given, std::move(matched));
    }
  }

  const pt2::Node& source_;
  const c10::OperatorHandle& op_;
  const c10::FunctionSchema& schema_;
  const Context& context_;
  const Setting& setting_;
  Builder& builder_;
  std::vector<graph::Argument> arguments_;
};

}  // namespace

void add_operator_call(const pt2::Node& node, const c10::OperatorHandle& op, const Context& context, Builder& builder) {
  // It pins the export's device and dtype.
  if (op.schema().name() != "aten::_assert_tensor_metadata") OperatorCall(node, op, context, builder).add();
}

bool is_in_evaluation(std::size_t input, const Context& context) {
  const auto& [role, name] = context.resolved.program.inputs[input];
  return role != pt2::Input::Role::kArgument && !context.setting.training[context.resolved.modules.module_at(name)];
}

bool skips_write(std::size_t input, const Context& context) {
  const std::string& name = context.resolved.program.inputs[input].name;
  return is_in_evaluation(input, context) &&
         is_among(name.substr(name.rfind('.') + 1), {"num_batches_tracked", "running_mean", "running_var"});
}

}  // namespace heddle::exported
