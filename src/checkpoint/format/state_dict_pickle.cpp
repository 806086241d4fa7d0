#include "checkpoint/format/state_dict_pickle.h"

namespace heddle::checkpoint {
namespace {

template <class Integer>
std::string bytes_of(Integer value) {
  return {reinterpret_cast<const char*>(&value), sizeof(value)};
}

std::string integer(std::uint64_t value) { return "\x8a\x08" + bytes_of(value); }
std::string text(const std::string& value) { return "X" + bytes_of(static_cast<std::uint32_t>(value.size())) + value; }
std::string global(std::string_view module, std::string_view name) { return concat('c', module, '\n', name, '\n'); }

std::string tuple(const Shape& values) {
  std::string bytes = "(";
  for (const std::int64_t value : values) bytes += integer(value);
  return bytes + "t";
}

}  // namespace

std::string state_dict_pickle(std::span<const TensorHeading> tensors) {
  std::string bytes = "\x80\x02}";
  for (std::size_t index = 0; index < tensors.size(); ++index) {
    const auto& [name, dtype, shape] = tensors[index];
    const bool typed = !dtype->storage_class.empty();
    const std::string storage = concat(
        '(', text("storage"), typed ? global("torch", dtype->storage_class) : global("torch.storage", "UntypedStorage"),
        text(std::to_string(index)), text("cpu"), integer(elements_of(shape) * (typed ? 1 : dtype->bytes)), "tQ");
    bytes += concat(text(name), global("torch._utils", typed ? "_rebuild_tensor_v2" : "_rebuild_tensor_v3"), '(',
                    storage, integer(0), tuple(shape), tuple(contiguous_strides(shape)), "\x89",
                    global("collections", "OrderedDict"), ")R", typed ? "" : global("torch", dtype->torch_name), "tRs");
  }
  return bytes + ".";
}

}  // namespace heddle::checkpoint
