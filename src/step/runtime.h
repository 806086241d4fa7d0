#pragma once

#include <heddle/fabric.h>

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>

#include "checkpoint/background.h"
#include "cluster/placement.h"
#include "comm/mesh.h"
#include "comm/stop_poll.h"
#include "compat/generators.h"
#include "compat/repacking_warning.h"
#include "config/job_config.h"
#include "config/precision_policy.h"
#include "data/data_order.h"
#include "launch/stop_signals.h"
#include "logging/journal.h"
#include "logging/profile.h"
#include "parallel/data_parallel.h"
#include "parallel/drift/replica_check.h"
#include "parallel/row_gatherer.h"
#include "step/step_verdict.h"

namespace heddle::detail {

/// Everything that one `launch` made. The `Fabric` and all that it sets up share it.
struct Runtime {
  Runtime(JobConfig chosen, Placement where, c10::Device own_device, Mesh groups, bool as_thread)
      : is_thread(as_thread),
        stop_request(/*takes_signals=*/!as_thread),
        config(std::move(chosen)),
        placement(where),
        device(own_device),
        policy(policy_of(config.precision)),
        mesh(std::move(groups)),
        models(mesh, config.sharding, device, policy.autocast),
        replicas(models, device),
        verdict(config, models, device),
        journal(device, mesh.world->context().tasks) {}

  /// For tests and `heddle doctor`, which have only a `Fabric`.
  static Runtime& of(const Fabric& fabric) { return *fabric.runtime_; }
  static Fabric fabric_of(std::shared_ptr<Runtime> runtime) { return Fabric(std::move(runtime)); }

  /// Null unless the job is profiled.
  [[nodiscard]] Timeline* timeline() const { return mesh.world->context().timeline.get(); }

  struct Turn {
    ThreadGate::Collective collective;
    GeneratorScope draws;
  };
  /// Gives the calling thread the job, and its random stream, for a collective call.
  [[nodiscard]] Turn take_turn() const {
    return {ThreadGate::Collective(mesh.world->gate()), GeneratorScope(generator)};
  }

  /// Hold it while a model's operators run. Null where cuDNN has no cause to repack.
  [[nodiscard]] std::shared_ptr<void> filter_warnings() const {
    if (device.is_cpu() || !config.sharding.shards_optimizer()) return nullptr;
    return std::make_shared<RepackingWarningFilter>(placement.rank == 0);
  }

  /// Whether the rank is a thread of a host, and not a process.
  bool is_thread;
  /// It ends last, so that no signal cuts a save in the background short.
  StopRequest stop_request;
  /// A process's claim on its settings. That of threads belongs to their `launch`.
  std::shared_ptr<void> settings;
  /// A thread's stream on the CPU. Undefined for a process, which has LibTorch's.
  at::Generator generator;
  JobConfig config;
  Placement placement;
  c10::Device device;
  PrecisionPolicy policy;
  Mesh mesh;
  /// Set by `launch`. It outlives the models, whose prefetches may still be taking rounds.
  std::optional<StopPoll> stop_poll;
  /// A save in the background sets it too, so it outlives the saver.
  bool has_warned_of_keep_last = false;
  checkpoint::BackgroundSaver background_saver;
  DataParallel models;
  ReplicaCheck replicas;
  StepVerdict verdict;
  RowGatherer row_gatherer{mesh.data};
  std::atomic<bool> has_warned_of_all_gather = false;
  std::atomic<bool> has_warned_of_rounded_blend = false;
  std::atomic<bool> has_warned_of_gathered_blend = false;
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
