#pragma once

#include <map>
#include <string_view>
#include <unordered_set>

#include "state/exported/operators.h"

namespace heddle::exported {

/// The values that an operator writes to, directly, through views or within a region.
class Writes {
 public:
  /// The program must outlive it.
  Writes(const pt2::Program& program, const Operators& operators);

  /// `graph` is the program's, or a region's.
  [[nodiscard]] bool reach(const pt2::Graph& graph, const pt2::Argument& value) const;

 private:
  using Names = std::unordered_set<std::string_view>;

  void mark(const pt2::Graph& graph, const Operators& operators);
  void mark_region(const pt2::Graph& outer, const pt2::Node& node, const pt2::Graph& region,
                   const Operators& operators);

  std::map<const pt2::Graph*, Names> written_;
};

}  // namespace heddle::exported
