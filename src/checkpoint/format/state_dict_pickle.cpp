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

std::string pickled_tensor(const TensorHeading& tensor, std::size_t index) {
  const auto& [name, dtype, shape] = tensor;
  const bool typed = !dtype->storage_class.empty();
  const std::string storage = concat(
      '(', text("storage"), typed ? global("torch", dtype->storage_class) : global("torch.storage", "UntypedStorage"),
      text(std::to_string(index)), text("cpu"), integer(elements_of(shape) * (typed ? 1 : dtype->bytes)), "tQ");
  return concat(global("torch._utils", typed ? "_rebuild_tensor_v2" : "_rebuild_tensor_v3"), '(', storage, integer(0),
                tuple(shape), tuple(contiguous_strides(shape)), "\x89", global("collections", "OrderedDict"), ")R",
                typed ? "" : global("torch", dtype->torch_name), "tR");
}

std::string pickled_leaf(const PickledLeaf& leaf, std::size_t& tensors) {
  if (const auto* tensor = std::get_if<TensorHeading>(&leaf)) return pickled_tensor(*tensor, tensors++);
  if (const auto* flag = std::get_if<bool>(&leaf)) return *flag ? "\x88" : "\x89";
  if (const auto* whole = std::get_if<std::int64_t>(&leaf)) return integer(*whole);
  if (const auto* string = std::get_if<std::string>(&leaf)) return text(*string);
  if (!std::holds_alternative<double>(leaf)) return "N";
  const std::string bytes = bytes_of(std::get<double>(leaf));
  return "G" + std::string(bytes.rbegin(), bytes.rend());
}

std::string pickled_tree(const pt2::TreeSpec& tree, const PickledLeaf*& leaf, std::size_t& tensors) {
  using enum pt2::TreeSpec::Kind;
  if (tree.kind == kLeaf) return pickled_leaf(*leaf++, tensors);
  std::string bytes = tree.kind == kTuple ? "(" : tree.kind == kList ? "](" : "}(";
  for (std::size_t i = 0; i < tree.children.size(); ++i) {
    if (tree.kind == kDict) bytes += text(tree.keys[i]);
    bytes += pickled_tree(tree.children[i], leaf, tensors);
  }
  return bytes + (tree.kind == kTuple ? "t" : tree.kind == kList ? "e" : "u");
}

}  // namespace

std::string tree_pickle(const pt2::TreeSpec& tree, std::span<const PickledLeaf> leaves) {
  const PickledLeaf* next = leaves.data();
  std::size_t tensors = 0;
  return "\x80\x02" + pickled_tree(tree, next, tensors) + ".";
}

std::string state_dict_pickle(std::span<const TensorHeading> tensors) {
  std::string bytes = "\x80\x02}";
  for (std::size_t index = 0; index < tensors.size(); ++index)
    bytes += text(tensors[index].name) + pickled_tensor(tensors[index], index) + "s";
  return bytes + ".";
}

}  // namespace heddle::checkpoint
