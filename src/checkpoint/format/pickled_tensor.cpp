#include "checkpoint/format/pickled_tensor.h"

#include <algorithm>

#include "base/lower_case.h"

namespace heddle::checkpoint {
namespace {

using Kind = PickleValue::Kind;

constexpr std::string_view kRebuildPrefix = "torch._utils._rebuild_";
constexpr std::uint64_t kMostExpandedBytes = std::uint64_t{256} << 20;

/// The call that makes a tensor, without those that turn it into a parameter or a subclass.
struct Rebuild {
  /// What follows `kRebuildPrefix`, such as "tensor_v2". Empty if the value is no tensor.
  std::string_view function;
  PickleValue arguments;

  [[nodiscard]] bool is_dense() const { return function == "tensor" || function == "tensor_v2" || has_dtype(); }
  [[nodiscard]] bool has_dtype() const { return function == "tensor_v3"; }
};

Rebuild rebuild_of(PickleValue value) {
  constexpr int kMostWrappers = 8;  // a damaged pickle could wrap a value in itself
  for (int wrappers = 0; wrappers < kMostWrappers; ++wrappers) {
    std::string_view callee = value.callee();
    PickleValue arguments = value.arguments();
    if (callee.starts_with("torch.") && callee.find("._rebuild_from_type") != std::string_view::npos) {
      callee = arguments[0].text();  // the arguments are a function, the subclass, and the function's arguments
      arguments = arguments[2];
    }
    if (callee == "torch.nn.parameter.Parameter") {  // before PyTorch 1.0
      value = arguments.size() > 0 ? arguments[0] : value.state()[0];
      continue;
    }
    if (!callee.starts_with(kRebuildPrefix)) break;
    callee.remove_prefix(kRebuildPrefix.size());
    if (!callee.starts_with("parameter") && callee != "device_tensor_from_cpu_tensor") return {callee, arguments};
    value = arguments[0];
  }
  return {"", value};
}

std::string_view without_module(PickleValue global) { return global.text().substr(global.text().rfind('.') + 1); }

/// Takes a dtype, or a storage class by Python's name or by LibTorch's, such as torch.UInt16Storage.
const Dtype* find_torch_dtype(PickleValue global) {
  const std::string_view name = without_module(global);
  const std::string plain = in_lower_case(std::string(name.substr(0, name.rfind("Storage"))));
  const auto found = std::ranges::find_if(
      dtypes(), [&](const Dtype& dtype) { return dtype.torch_name == plain || dtype.storage_class == name; });
  return name.empty() || found == dtypes().end() ? nullptr : &*found;
}

PickleValue expect(PickleValue value, Kind kind) {
  if (!value.is(kind)) malformed("its pickle describes a tensor with a value of the wrong type");
  return value;
}

Shape sizes_in(PickleValue tuple) {
  Shape sizes(expect(tuple, Kind::kSequence).size());
  for (std::size_t dim = 0; dim < sizes.size(); ++dim) sizes[dim] = expect(tuple[dim], Kind::kInteger).integer();
  return sizes;
}

/// The arguments of a dense tensor's call.
struct DenseArguments {
  explicit DenseArguments(const Rebuild& call)
      : storage_id(call.arguments[0][0]),
        offset(call.arguments[1]),
        sizes(call.arguments[2]),
        strides(call.arguments[3]),
        dtype(call.has_dtype() ? call.arguments[6] : storage_id[1]),
        flags(call.arguments[call.has_dtype() ? 7 : 6]) {}

  /// "storage", its class, key, device and length. The legacy format adds the key, offset and length of a view of it.
  PickleValue storage_id;
  PickleValue offset;
  PickleValue sizes;
  PickleValue strides;
  PickleValue dtype;
  PickleValue flags;
};

std::string why_unreadable(PickleValue value, const Rebuild& call) {
  const auto is = [&](std::string_view start) { return call.function.starts_with(start); };
  if (is("sparse")) return "it is sparse. In Python, save its to_dense()";
  if (is("qtensor")) return "it is quantized. In Python, save its dequantize()";
  if (is("meta")) return "it was on the meta device, so the file has no values for it";
  if (value.is(Kind::kSequence)) return "it is packed for a quantized layer. In Python, save the float model";
  const std::string_view type = is("wrapper_subclass") ? call.arguments[0].text() : value.callee();
  return concat("it is made by ", type, ", and Heddle runs nothing from a file. In Python, save a plain tensor");
}

StoredTensor dense_tensor(const std::string& name, const DenseArguments& call, const LocateStorage& locate) {
  const Dtype* dtype = find_torch_dtype(expect(call.dtype, Kind::kGlobal));
  if (dtype == nullptr) {
    return unreadable_tensor(concat("Heddle lacks its dtype, ", call.dtype.text(), ". In Python, convert it"));
  }
  if (std::max(call.sizes.size(), call.strides.size()) > kMostDimensions) {
    return unreadable_tensor(concat("it has more than ", kMostDimensions, " dimensions, which is the limit"));
  }
  const Record storage = locate(std::string(expect(call.storage_id[2], Kind::kText).text()));
  std::uint64_t position = storage.range.start;
  for (const std::int64_t offset : {call.storage_id[5][1].integer(), expect(call.offset, Kind::kInteger).integer()}) {
    position += std::min<std::uint64_t>(offset, storage.range.size()) * dtype->bytes;
  }
  StoredTensor tensor = stored_whole(*dtype, sizes_in(call.sizes), position);
  tensor.parts[0].strides = sizes_in(call.strides);
  tensor.parts[0].strides.resize(tensor.shape.size(), -1);
  require_within(name, tensor.parts[0], *dtype, storage.range.end);
  if (tensor.bytes() > std::max(storage.range.size(), kMostExpandedBytes)) {
    return unreadable_tensor(concat("it repeats its values to ", tensor.bytes(), " bytes, and the limit is ",
                                    kMostExpandedBytes, ". In Python, save its contiguous()"));
  }

  ForeignTensor foreign{.storage = storage};
  for (std::size_t i = 0; i < call.flags.size(); i += 2) {
    const std::string_view flag = call.flags[i].text();
    if (i >= 4 || (flag != "conj" && flag != "neg")) {
      return unreadable_tensor(concat("it has the unknown flag \"", flag, "\". In Python, save its clone()"));
    }
    (flag == "conj" ? foreign.conjugate : foreign.negative) = true;  // PyTorch lists only the flags that are set
  }
  tensor.foreign = std::make_shared<const ForeignTensor>(foreign);
  return tensor;
}

}  // namespace

bool is_tensor(PickleValue value) { return !rebuild_of(value).function.empty(); }

TensorOutline outline_of(PickleValue value) {
  const Rebuild call = rebuild_of(value);
  if (!call.is_dense()) return {.has_dimensions = !call.function.empty(), .is_floating = true};
  const DenseArguments dense(call);
  const Dtype* dtype = find_torch_dtype(dense.dtype);
  const bool is_integral =
      dtype != nullptr && (dtype->torch_name.find("int") != std::string_view::npos || dtype->torch_name == "bool");
  return {.has_dimensions = dense.sizes.size() > 0, .is_floating = !is_integral};
}

StoredTensor tensor_of(const std::string& name, PickleValue value, const LocateStorage& locate) {
  const Rebuild call = rebuild_of(value);
  return call.is_dense() ? dense_tensor(name, DenseArguments(call), locate)
                         : unreadable_tensor(why_unreadable(value, call));
}

std::size_t element_bytes(PickleValue storage_class) {
  if (const Dtype* dtype = find_torch_dtype(storage_class)) return dtype->bytes;
  return without_module(storage_class) == "QInt32Storage" ? 4 : 1;  // the other quantized ones, and UntypedStorage
}

}  // namespace heddle::checkpoint
