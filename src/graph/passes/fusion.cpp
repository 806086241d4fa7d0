#include <algorithm>
#include <list>

#include "compat/operators.h"
#include "graph/passes/fused_group.h"
#include "graph/passes/passes.h"

namespace heddle::graph {
namespace {

/// Turns a `cat` or `stack` of small pieces into a copy of each, which the loop that computes a piece can make.
bool split_join(Rewriter& out, const Node& node, const Usages& /*usages*/) {
  if (aten_name(node) != "cat" && aten_name(node) != "stack") return false;
  const ValueId joined = node.results[0];
  const Layout whole = out.layout_of({joined});
  const std::vector<Operand>& pieces = node.arguments[0].operands;
  if (!loop_type_of(whole.dtype) || whole.elements() > kFewElements * std::ssize(pieces)) return false;
  const std::int64_t given = node.arguments[1].constant.toInt();
  const std::int64_t dim = given < 0 ? given + std::ssize(whole.sizes) : given;
  const bool stacks = aten_name(node) == "stack";
  out.allocate(joined);
  std::int64_t start = 0;
  for (const Operand& piece : pieces) {
    const std::int64_t length = stacks ? 1 : out.layout_of(piece).sizes[dim];
    Layout place = whole.narrowed(dim, std::exchange(start, start + length), length);
    if (stacks) {
      place.sizes.erase(place.sizes.begin() + dim);
      place.strides.erase(place.strides.begin() + dim);
    }
    out.copy(piece, {joined, std::move(place)});
  }
  return true;
}

/// Holds groups back for as long as later operators may join them. No two open groups conflict.
class Fusion {
 public:
  explicit Fusion(Graph& graph) : out_(graph), usages_(graph) {}

  void run() {
    out_.run([&](Node& node, std::size_t /*index*/) { visit(node); },
             [&] { close_if([](const FusedGroup& /*any*/) { return true; }); });
  }

 private:
  static constexpr std::size_t kMostOpen = 8;

  template <class Test>
  void close_if(const Test& test) {
    for (auto group = open_.begin(); group != open_.end();) {
      if (test(*group)) {
        group->emit(out_);
        group = open_.erase(group);
      } else {
        ++group;
      }
    }
  }

  void visit(Node& node) {
    const Graph& graph = out_.graph();
    const auto assignment = suits_kernels(graph, usages_, node) ? assignment_of(graph, node) : std::nullopt;
    if (assignment && FusedGroup(usages_, *assignment->target.view).can_take(*assignment))
      return add(node, *assignment);
    const bool only_allocates = node.kernel && !node.kernel->run;
    const bool is_foreign = node.op && may_depend_on_storage(node.op->schema());
    if (!only_allocates)
      close_if([&](const FusedGroup& group) {
        return is_foreign || !group.can_wait() || group.conflicts_with(graph, node);
      });
    out_.keep(std::move(node));
  }

  void add(Node& node, const Assignment& assignment) {
    const Graph& graph = out_.graph();
    // Best is a group whose results it reads.
    auto chosen = std::ranges::find_if(open_, [&](const FusedGroup& group) {
      return group.can_take(assignment) && group.conflicts_with(graph, node);
    });
    if (chosen == open_.end())
      chosen = std::ranges::find_if(open_, [&](const FusedGroup& group) { return group.can_take(assignment); });
    if (chosen == open_.end()) chosen = open_.emplace(open_.end(), usages_, *assignment.target.view);
    close_if([&](const FusedGroup& group) {
      return &group != &*chosen && (open_.size() > kMostOpen || group.conflicts_with(graph, node));
    });
    chosen->take(std::move(node), assignment);
  }

  Rewriter out_;
  Usages usages_;
  std::list<FusedGroup> open_;
};

}  // namespace

void fuse_elementwise(Graph& graph) {
  lower_operators(graph, split_join);
  Fusion(graph).run();
}

}  // namespace heddle::graph
