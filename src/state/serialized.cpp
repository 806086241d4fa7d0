// Types with LibTorch's save and load methods. Their archive is TorchScript, which can carry code, so only the plain
// values in it are stored, and a new archive is made of them.

#include "state/serialized.h"

#include <torch/serialize/archive.h>

#include <algorithm>
#include <iomanip>
#include <set>

#include "base/exception_text.h"
#include "compat/script.h"
#include "compat/tensor.h"
#include "os/environment.h"
#include "state/archive.h"

namespace heddle::detail {
namespace {

using torch::serialize::InputArchive;
using torch::serialize::OutputArchive;

/// A value in an archive, or a nested archive.
struct Node {
  std::string name = {};
  std::string kind = "archive";
  std::vector<Node> children = {};
  c10::IValue value = {};
};

InputArchive reopened(const std::function<void(OutputArchive&)>& write) {
  OutputArchive output(std::make_shared<torch::jit::CompilationUnit>());
  write(output);
  std::stringstream bytes;
  output.save_to(bytes);
  InputArchive input;
  input.load_from(bytes);
  return input;
}

Node node_of(std::string name, const c10::IValue& value) {
  Node node{std::move(name), value.tagKind(), {}, value};
  if (value.isObject()) {
    node.kind = "archive";
    const auto& object = value.toObjectRef();
    for (std::size_t slot = 0; slot < object.slots().size(); ++slot) {
      node.children.push_back(node_of(object.type()->getAttributeName(slot), object.getSlot(slot)));
    }
  } else if (value.isTuple() || value.isList()) {
    node.kind = value.isTuple() ? "tuple" : "list of " + value.toList().elementType()->str();
    for (const c10::IValue& item : value.isTuple() ? value.toTupleRef().elements().asArrayRef() : value.toListRef()) {
      node.children.push_back(node_of(std::to_string(node.children.size()), item));
    }
  } else {
    node.kind = value.isTensor() ? "Tensor" : value.isString() ? "str" : value.type()->str();
  }
  return node;
}

Node saved_by(const std::function<void(OutputArchive&)>& save) {
  InputArchive input = reopened(save);
  Node root;
  for (const std::string& name : input.keys()) {
    c10::IValue value;
    input.read(name, value);
    root.children.push_back(node_of(name, value));
  }
  return root;
}

constexpr std::string_view kStateOf = "Tensor for parameter ";
constexpr std::string_view kArrayFor = "Tensor for ";

/// Replaces addresses by positions from 1, which are the same in every process, and marks each array.
void mark_state(Node& node, const OptimizedTensors& optimized, std::optional<std::size_t> owner,
                std::set<std::size_t>& named) {
  const auto positions_of = [&](const std::string& text) {
    std::vector<std::size_t> positions;
    for (std::size_t index = 0; index < optimized.listed.size(); ++index) {
      if (text == std::to_string(reinterpret_cast<std::uintptr_t>(identity_of(optimized.listed[index]))))
        positions.push_back(index);
    }
    return positions;
  };
  if (const auto positions = positions_of(node.name); !positions.empty())
    node.name = std::to_string(*(owner = positions[0]) + 1);
  if (node.value.isString()) {
    // A tied parameter gets each of its positions in turn, or LibTorch would move its state out twice and leave null.
    const auto positions = positions_of(node.value.toStringRef());
    const auto unused =
        std::ranges::find_if(positions, [&](std::size_t position) { return named.insert(position).second; });
    if (!positions.empty()) node.value = std::to_string((unused != positions.end() ? *unused : positions[0]) + 1);
  } else if (node.value.isTensor() && node.value.toTensor().defined()) {
    const c10::IntArrayRef sizes = node.value.toTensor().sizes();
    if (owner && sizes == optimized.listed[*owner].sizes()) {
      node.kind = concat(kStateOf, *owner);
    } else if (!sizes.empty()) {
      node.kind = concat(kArrayFor, optimized.layout);
    }
  }
  const bool one_each = node.value.isList() && node.children.size() == optimized.listed.size();
  for (std::size_t index = 0; index < node.children.size(); ++index)
    mark_state(node.children[index], optimized, one_each ? index : owner, named);
  if (node.kind == "archive") std::ranges::sort(node.children, {}, &Node::name);
}

void write_children(const Node& node, OutputArchive& output) {
  for (const Node& child : node.children) {
    if (child.kind == "archive") {
      OutputArchive nested(output.compilation_unit());
      write_children(child, nested);
      output.write(child.name, nested);
    } else if (child.value.isTensor()) {
      output.write(child.name, child.value.toTensor());
    } else {
      output.write(child.name, child.value);
    }
  }
}

void load_from(const Node& root, const std::function<void(InputArchive&)>& load) {
  InputArchive input = reopened([&](OutputArchive& output) { write_children(root, output); });
  load(input);
}

template <class Plain>
bool exchange_value(Archive& archive, const std::string& key, Node& node) {
  Plain plain = is_saving(archive) ? node.value.to<Plain>() : Plain();
  if (!exchange_plain(archive, key, plain)) return false;
  node.value = std::move(plain);
  return true;
}

bool exchange_tensor(Archive& archive, const std::string& key, Node& node, const OptimizedTensors* optimized) {
  at::Tensor tensor = is_saving(archive) ? node.value.toTensor() : at::Tensor();
  const int owner =
      node.kind.starts_with(kStateOf) ? parse_integer(node.kind.substr(kStateOf.size())).value_or(-1) : -1;
  if (optimized != nullptr && owner >= 0 && owner < std::ssize(optimized->listed)) {
    optimized->transfer_state_of(key, owner, tensor);
  } else if (node.kind == "Tensor" || (optimized != nullptr && node.kind == concat(kArrayFor, optimized->layout))) {
    transfer_tensor(archive, key, tensor);
  } else {
    archive.note_misfit(key, concat("it is a ", node.kind, ", and only its optimizer knows how to divide it anew"));
  }
  node.value = tensor;
  return !archive.has_misfit_under(key);
}

bool make_container(Node& node) {
  std::vector<c10::IValue> items;
  items.reserve(node.children.size());
  for (const Node& child : node.children) items.push_back(child.value);
  if (node.kind == "tuple") node.value = c10::ivalue::Tuple::create(items);
  for (const c10::TypePtr& type :
       std::initializer_list<c10::TypePtr>{c10::TensorType::get(), c10::IntType::get(), c10::FloatType::get(),
                                           c10::BoolType::get(), c10::StringType::get()}) {
    if (node.kind != "list of " + type->str()) continue;
    node.value = make_typed_list(type, items);
    return true;
  }
  return node.kind == "tuple" || node.kind == "archive";
}

/// A container's own key holds the names and kinds of its children, as quoted strings. That is part of format 1.
bool exchange_node(Archive& archive, const std::string& key, Node& node, const OptimizedTensors* optimized,
                   std::size_t depth) {
  if (node.kind == "NoneType") return true;
  if (node.kind == "int") return exchange_value<std::int64_t>(archive, key, node);
  if (node.kind == "float") return exchange_value<double>(archive, key, node);
  if (node.kind == "bool") return exchange_value<bool>(archive, key, node);
  if (node.kind == "str") return exchange_value<std::string>(archive, key, node);
  if (node.kind.starts_with("Tensor")) return exchange_tensor(archive, key, node, optimized);
  std::string listing;
  for (const Node& child : node.children) listing += concat(std::quoted(child.name), std::quoted(child.kind));
  if (!exchange_plain(archive, key, listing)) return false;
  std::istringstream listed(is_saving(archive) ? "" : listing);
  for (Node child; listed >> std::quoted(child.name) >> std::quoted(child.kind);) node.children.push_back(child);
  bool whole = depth < checkpoint::kMostNesting;
  for (std::size_t index = 0; whole && index < node.children.size(); ++index) {
    whole = exchange_node(archive, concat(key, '/', index), node.children[index], optimized, depth + 1);
  }
  if (whole && make_container(node)) return true;
  if (archive.has_misfit_under(key)) return false;
  archive.note_misfit(key, concat("its archive has a value of type ", node.kind, " that a checkpoint cannot hold"));
  return false;
}

}  // namespace

void transfer_serialized(Archive& archive, const std::string& key, const std::function<void(OutputArchive&)>& save,
                         const std::function<void(InputArchive&)>& load, const OptimizedTensors* optimized) {
  const auto as_it_is = [&] {
    Node node = saved_by(save);
    std::set<std::size_t> named;
    if (optimized != nullptr) mark_state(node, *optimized, {}, named);
    return node;
  };
  Node root = is_saving(archive) ? as_it_is() : Node();
  if (is_assigning(archive) && archive.has_misfit_under(key)) return;
  if (!exchange_node(archive, key, root, optimized, 0) || is_saving(archive)) return;
  if (is_assigning(archive)) return load_from(root, load);

  // Only the object's own load() can tell whether the values fit. So load them as a trial, then restore its old state.
  Node before;
  try {
    before = as_it_is();
  } catch (const std::exception&) {
    return;  // its state cannot be saved yet, so a trial could not be undone
  }
  Node trial;
  archive.mode = Archive::Mode::kAssign;
  exchange_node(archive, key, trial, optimized, 0);
  archive.mode = Archive::Mode::kCheck;
  try {
    load_from(trial, load);
  } catch (const std::exception&) {
    archive.note_misfit(key, "its load() threw: " + text_of(std::current_exception()));
  }
  load_from(before, load);
}

void transfer_serialized(Archive& archive, const std::string& key, const std::function<void(OutputArchive&)>& save,
                         const std::function<void(InputArchive&)>& load) {
  transfer_serialized(archive, key, save, load, nullptr);
}

}  // namespace heddle::detail
