#pragma once

#include <heddle/options.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "checkpoint/background.h"
#include "cluster/placement.h"
#include "comm/mesh.h"
#include "config/job_config.h"
#include "config/precision_policy.h"
#include "data/data_order.h"
#include "logging/journal.h"
#include "logging/profile.h"
#include "parallel/data_parallel.h"
#include "precision/loss_scaler.h"
#include "step/loss_check.h"
#include "step/optimized_set.h"

namespace heddle::detail {

/// Everything that one `launch` made. The `Fabric` and all that it sets up share it.
struct Runtime {
  Runtime(JobConfig chosen, Placement where, c10::Device own_device, Mesh groups)
      : config(std::move(chosen)),
        placement(where),
        device(own_device),
        policy(policy_of(config.precision)),
        mesh(std::move(groups)),
        models(mesh, config.sharding, device, policy.autocast),
        loss_check(policy.scales_loss ? NonFiniteLoss("ignore") : config.non_finite_loss, mesh, device) {
    if (policy.scales_loss) scaler.emplace(config.loss_scaling, device);
  }

  JobConfig config;
  Placement placement;
  c10::Device device;
  PrecisionPolicy policy;
  Mesh mesh;
  checkpoint::BackgroundSaver background_saver;
  DataParallel models;
  LossCheck loss_check;
  std::optional<LossScaler> scaler;
  std::vector<std::weak_ptr<OptimizedSet>> optimizers;
  DataOrder data_order;
  std::int64_t backward_passes = 0;
  /// Synced backward passes, with those before a loaded checkpoint.
  std::int64_t steps = 0;
  Journal journal;
  /// Null unless `HEDDLE_PROFILE` asks for one.
  std::unique_ptr<Profile> profile;
  bool tunes_heap = false;
};

}  // namespace heddle::detail
