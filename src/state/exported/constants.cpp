#include "state/exported/constants.h"

#include <ATen/core/jit_type.h>

#include "checkpoint/local_shard.h"

namespace heddle::exported {
namespace {

using c10::TypeKind;

std::optional<c10::IValue> number_as(const c10::Scalar& number, TypeKind kind) {
  if (kind == TypeKind::NumberType) return number;
  if (number.isComplex()) return {};
  if (kind == TypeKind::FloatType || kind == TypeKind::SymFloatType) return number.toDouble();
  if (number.isFloatingPoint()) return {};
  if (kind == TypeKind::IntType || kind == TypeKind::SymIntType) return number.toLong();
  if (kind == TypeKind::BoolType || kind == TypeKind::SymBoolType) return number.toBool();
  return {};
}

c10::MemoryFormat memory_format_of(pt2::MemoryFormat format) {
  if (format == pt2::MemoryFormat::kContiguous) return c10::MemoryFormat::Contiguous;
  if (format == pt2::MemoryFormat::kChannelsLast) return c10::MemoryFormat::ChannelsLast;
  return format == pt2::MemoryFormat::kPreserve ? c10::MemoryFormat::Preserve : c10::MemoryFormat::ChannelsLast3d;
}

}  // namespace

c10::Scalar scalar_of(const pt2::Number& number) {
  return std::visit([](auto value) { return c10::Scalar(value); }, number);
}

pt2::Number number_of(const c10::Scalar& scalar) {
  if (scalar.isBoolean()) return scalar.toBool();
  return scalar.isIntegral(/*includeBool=*/false) ? pt2::Number(scalar.toLong()) : pt2::Number(scalar.toDouble());
}

std::optional<c10::Scalar> scalar_in(const pt2::Argument& argument) {
  if (const auto* number = argument.as<pt2::Number>()) return scalar_of(*number);
  if (const auto* complex = argument.as<std::complex<double>>()) return c10::complex<double>(*complex);
  return {};
}

c10::TypePtr plain_type_of(const c10::TypePtr& type) {
  return type->kind() == TypeKind::OptionalType ? type->containedType(0) : type;
}

c10::IValue empty_list_of(const c10::TypePtr& element) {
  if (element->kind() == TypeKind::SymIntType) return c10::List<std::int64_t>();
  return c10::impl::GenericList(element);
}

std::optional<c10::IValue> constant_of(const pt2::Argument& given, const c10::TypePtr& type,
                                       const pt2::Program& program, const Setting& setting) {
  if (given.is_none() && type->kind() == TypeKind::OptionalType) return c10::IValue();
  const TypeKind kind = plain_type_of(type)->kind();
  if (const auto number = scalar_in(given)) return number_as(*number, kind);
  if (const auto* text = given.as<std::string>(); text && kind == TypeKind::StringType) return *text;
  if (const auto* dtype = given.as<const checkpoint::Dtype*>(); dtype && kind == TypeKind::ScalarTypeType)
    return setting.computed_dtype(checkpoint::scalar_type_of(**dtype));
  if (const auto* device = given.as<pt2::Device>(); device && kind == TypeKind::DeviceObjType)
    return device_for(device->type == "cpu", program, setting);
  if (given.as<pt2::StridedLayout>() && kind == TypeKind::LayoutType) return c10::kStrided;
  if (const auto* format = given.as<pt2::MemoryFormat>(); format && kind == TypeKind::MemoryFormatType)
    return memory_format_of(*format);

  const auto* items = given.as<pt2::Argument::List>();
  if (items == nullptr || kind != TypeKind::ListType) return {};
  const c10::TypePtr element = plain_type_of(type)->containedType(0);
  c10::impl::GenericList list = empty_list_of(element).toList();
  for (const pt2::Argument& item : *items) {
    const auto value = constant_of(item, element, program, setting);
    if (!value) return {};
    list.push_back(*value);
  }
  return list;
}

}  // namespace heddle::exported
