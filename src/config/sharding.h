#pragma once

#include <heddle/options.h>

namespace heddle {

/// What a strategy divides among ranks, and where it keeps it.
struct Sharding {
  /// 0 divides nothing, 1 optimizer state, 2 gradients too, and 3 parameters too.
  int stage = 0;
  /// The optimizer's state, and so its step, are on the host.
  bool offloads_optimizer = false;
  /// The parameters' shards are on the host too. Stage 3 only.
  bool offloads_parameters = false;

  [[nodiscard]] bool shards_optimizer() const { return stage >= 1; }
  [[nodiscard]] bool shards_gradients() const { return stage >= 2; }
  [[nodiscard]] bool shards_parameters() const { return stage >= 3; }
  bool operator==(const Sharding&) const = default;
};

Sharding sharding_of(Strategy strategy);
/// The name of the closest strategy. The two kinds of stage 3 offload share a name.
Strategy name_of(const Sharding& sharding);

}  // namespace heddle
