#include <map>
#include <unordered_map>

#include "compat/operators.h"
#include "cpu/matrix_product.h"
#include "cpu/tunings.h"
#include "graph/passes/passes.h"
#include "graph/passes/rewriter.h"
#include "graph/passes/usage.h"

namespace heddle::graph {
namespace {

/// An `mm`, `addmm` or `bmm`.
struct ProductCall {
  Operand left;
  Operand right;
  Operand addend;
  /// Without its addresses.
  MatrixProduct product = {};
  std::int64_t count = 1;
  std::int64_t left_step = 0;
  std::int64_t right_step = 0;
  /// The first product that has the same right matrix, and for that one, how many do.
  ProductCall* first_sibling = nullptr;
  int siblings = 0;
  ValueId packed = kNoValue;
  /// That of the product, or of the node that has become its epilogue.
  ValueId result = kNoValue;
  Operand gate = {};
};

FloatMatrix strides_of(const Layout& layout) { return {nullptr, layout.strides.end()[-2], layout.strides.back()}; }

std::optional<ProductCall> product_call(const Graph& graph, const Usages& usages, const Node& node) {
  const std::string_view name = aten_name(node);
  if ((name != "mm" && name != "addmm" && name != "bmm") || !node.op->operator_name().overload_name.empty() ||
      !suits_kernels(graph, usages, node)) {
    return std::nullopt;
  }
  const std::size_t first = name == "addmm" ? 1 : 0;
  ProductCall call{operand_at(node, first), operand_at(node, first + 1), first > 0 ? operand_at(node, 0) : Operand()};
  const Layout& left = graph.layout_of(call.left);
  const Layout& right = graph.layout_of(call.right);
  const Layout& result = graph.layout_of({node.results[0]});
  MatrixProduct& product = call.product;
  product.left = strides_of(left);
  product.right = strides_of(right);
  product.rows = result.sizes.end()[-2];
  product.result_stride = product.columns = result.sizes.back();
  product.depth = left.sizes.back();
  call.result = node.results[0];
  const std::int64_t count = result.elements() / (product.rows * product.columns);
  if (result.dtype != at::kFloat || !result.is_contiguous() ||
      !((count == 1 && is_dot_products(product)) || suits_tiles(count, product.rows, product.depth, product.columns)))
    return std::nullopt;
  // In multiply-adds. From here on a BLAS that suits the CPU is as fast, and dispatch no longer counts.
  constexpr std::int64_t kLarge = std::int64_t{1} << 25;
  const bool is_large =
      product.rows > MatrixProduct::kFewRows && product.rows * product.depth * product.columns > kLarge;
  if (is_large && !is_in_use(Tuning::kProducts)) return std::nullopt;
  if (name == "bmm")
    std::tie(call.count, call.left_step, call.right_step) =
        std::tuple(left.sizes[0], left.strides[0], right.strides[0]);
  if (name != "addmm") return call;
  product.addend = strides_of(graph.layout_of(call.addend).broadcast_to(result.sizes));
  const auto is_one = [&](std::size_t position) { return node.arguments[position].constant.toScalar().equal(1); };
  if (!is_one(3) || !is_one(4) || (product.addend.column_stride != 1 && product.columns > 1)) return std::nullopt;
  return call;
}

/// Links the products that use one right matrix while nothing changes it.
void find_siblings(const Graph& graph, const Usages& usages, std::vector<std::optional<ProductCall>>& calls) {
  using enum Usage::Owner;
  using Firsts = std::unordered_map<ValueId, ProductCall*>;
  std::map<Usage::Owner, Firsts> firsts;
  for (std::size_t index = 0; index < calls.size(); ++index) {
    const Node& node = graph.nodes[index];
    // The schema of a foreign operator may not say what it writes.
    if (node.routine || (node.op && may_depend_on_storage(node.op->schema()))) firsts.clear();
    for_each_written(node, [&](const Operand& written) {
      const Usage::Owner owner = usages[written.value].owner;
      firsts[owner].erase(written.value);
      if (owner != kGraph) firsts.erase(kUnknown);
      if (owner == kUnknown) firsts.erase(kCapture);
    });
    std::optional<ProductCall>& call = calls[index];
    if (!call || call->count > 1 || call->product.rows > MatrixProduct::kFewRows ||
        !suits_tiles(1, call->product.rows, call->product.depth, call->product.columns))
      continue;
    ProductCall*& first = firsts[usages[call->right.value].owner][call->right.value];
    if (first == nullptr || !graph.layout_of(first->right).has_places_of(graph.layout_of(call->right))) first = &*call;
    ++(call->first_sibling = first)->siblings;
  }
}

/// Has a product apply the ReLU, or the gradient of one, that is all that reads its result. Returns those nodes.
std::vector<bool> find_epilogues(const Graph& graph, const Usages& usages,
                                 std::vector<std::optional<ProductCall>>& calls) {
  std::vector<bool> is_epilogue(graph.nodes.size());
  std::vector<std::int32_t> last_written(graph.values.size(), -1);
  const auto is_whole = [&](const Operand& operand) {
    const Layout& layout = graph.layout_of(operand);
    return layout.dtype == at::kFloat && layout.offset == 0 && layout.is_contiguous() &&
           layout.bytes() == graph.layout_of({operand.value}).bytes();
  };
  for (std::int32_t index = 0; index < std::ssize(graph.nodes); ++index) {
    const Node& node = graph.nodes[index];
    for_each_written(node, [&](const Operand& written) { last_written[written.value] = index; });
    const bool gates = aten_name(node) == "threshold_backward";
    if ((!gates && aten_name(node) != "relu") || has_out_argument(node.op->schema()) ||
        !suits_kernels(graph, usages, node))
      continue;
    const Operand& given = operand_at(node, 0);
    const std::int32_t maker = usages[given.value].maker;
    if (maker < 0 || !calls[maker] || calls[maker]->result != given.value || usages[given.value].uses != 1 ||
        !is_whole(given) || !is_whole({node.results[0]}))
      continue;
    ProductCall& call = *calls[maker];
    if (gates) {
      // It is read when the product runs, so it must have its values by then.
      const Operand& gate = operand_at(node, 1);
      const Usage& usage = usages[gate.value];
      if (usage.owner != Usage::Owner::kGraph || std::max(usage.maker, last_written[gate.value]) >= maker ||
          !is_whole(gate) || graph.layout_of(gate).sizes != graph.layout_of(given).sizes ||
          !node.arguments[2].constant.toScalar().equal(0))
        continue;
      call.gate = gate;
      call.product.epilogue.gate = {nullptr, call.product.columns, 1};
    }
    call.product.epilogue.relu = !gates;
    call.result = node.results[0];
    is_epilogue[index] = true;
  }
  return is_epilogue;
}

void emit_packing(Rewriter& out, ProductCall& call) {
  const auto run = [product = call.product](Addresses at) {
    pack_whole({address_as(at, 0), product.right.row_stride, product.right.column_stride}, product.depth,
               product.columns, address_as(at, 1));
  };
  call.packed =
      out.add_value(Layout::contiguous(at::kFloat, {packed_floats(call.product.depth, call.product.columns)}));
  out.launch({"pack", run}, {call.right}, {{call.packed}}, {call.packed});
}

Kernel product_kernel(const ProductCall& call) {
  const auto run = [shape = call.product, count = call.count, left_step = call.left_step,
                    right_step = call.right_step](Addresses at) {
    multiply(count, [&](std::int64_t index) {
      MatrixProduct product = shape;
      product.left.data = address_as(at, 0) + (index * left_step);
      product.right.data = address_as(at, 1) + (index * right_step);
      product.addend.data = address_as(at, 2);
      const std::int64_t start = index * shape.rows * shape.columns;
      if (at[3] != nullptr) product.epilogue.gate.data = address_as(at, 3) + start;
      product.result = address_as(at, 4) + start;
      return product;
    });
  };
  const bool gates = call.gate.value != kNoValue;
  return {call.product.epilogue.relu ? "product and relu" : gates ? "product and relu backward" : "product", run};
}

}  // namespace

void call_products_directly(Graph& graph) {
  constexpr int kLeastSiblings = 3;
  const Usages usages(graph);
  std::vector<std::optional<ProductCall>> calls;
  calls.reserve(graph.nodes.size());
  for (const Node& node : graph.nodes) calls.push_back(product_call(graph, usages, node));
  find_siblings(graph, usages, calls);
  const std::vector<bool> is_epilogue = find_epilogues(graph, usages, calls);

  Rewriter out(graph);
  out.run([&](Node& node, std::size_t index) {
    if (is_epilogue[index]) return;
    if (!calls[index]) return out.keep(std::move(node));
    ProductCall& call = *calls[index];
    MatrixProduct& product = call.product;
    if (call.siblings >= kLeastSiblings) emit_packing(out, call);
    product.is_packed = call.first_sibling != nullptr && call.first_sibling->packed != kNoValue;
    const Operand right = product.is_packed ? Operand{call.first_sibling->packed} : call.right;
    out.launch(product_kernel(call), {call.left, right, call.addend, call.gate}, {{call.result}}, {call.result});
  });
}

}  // namespace heddle::graph
