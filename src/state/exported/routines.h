#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "graph/runner.h"
#include "state/exported/setting.h"

/// The nodes of an imported graph that are not operators. A region is a graph of its own, which takes their arguments.
namespace heddle::exported {

using Region = std::shared_ptr<const graph::Runner>;

graph::Routine arithmetic(const pt2::Function& function);

graph::Routine plain(Region region);
graph::Routine with_grad_mode(bool on, Region region);
/// Without a dtype it keeps the thread's.
graph::Routine with_autocast(c10::DeviceType device, bool on, std::optional<c10::ScalarType> dtype, Region region);
/// Its first argument picks the region.
graph::Routine branch(Region if_true, Region if_false);

/// How a replay gets an argument: a weight or a number, an activation, or one that is changed in place.
enum class Replayed : std::uint8_t { kAsItIs, kFromSaved, kFromCopy };
graph::Routine recomputed(Region region, std::vector<Replayed> arguments);

/// Runs its body.
graph::Routine without_autocast();

/// Returns the number, limited to the range of `dtype`, or else of its argument's dtype, or else of the default one.
graph::Routine within_range(const c10::Scalar& number, std::optional<c10::ScalarType> dtype);

/// How to give one dtype to tensors that had one in the export.
struct DtypeMatch {
  /// The tensor whose dtype counts. Without one it is a dtype other than `exported`, or else the widest.
  std::optional<std::size_t> anchor;
  std::optional<c10::ScalarType> exported;
  /// For each tensor, whether it may be a mask, whose finite numbers must stay finite.
  std::vector<bool> saturates;
};
graph::Routine match_dtypes(DtypeMatch match);

}  // namespace heddle::exported
