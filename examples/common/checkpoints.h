#pragma once

#include <heddle/heddle.h>

#include <CLI/CLI.hpp>
#include <cstdint>
#include <filesystem>
#include <string>

namespace examples {

/// What --checkpoints and --save-every ask for. Without a folder it does nothing.
struct Checkpoints {
  std::filesystem::path folder;
  int64_t every = 100;
  bool trainable_only = false;

  void add_flags(CLI::App& app) {
    app.add_option("--checkpoints", folder, "Save to this folder, and resume from its newest checkpoint");
    app.add_option("--save-every", every, "Steps between checkpoints")
        ->check(CLI::PositiveNumber)
        ->capture_default_str();
  }

  void resume(heddle::Fabric& fabric, const heddle::State& state) const {
    if (folder.empty()) return;
    if (const auto newest = fabric.newest_checkpoint(folder)) {
      fabric.load(*newest, state, {.trainable_only = trainable_only});
      fabric.out() << "resumed from " << newest->string() << std::endl;
    }
  }

  /// Call after each step. Returns false if a signal has asked the job to stop; its state is then on disk.
  [[nodiscard]] bool after_step(heddle::Fabric& fabric, const heddle::State& state, int64_t step) const {
    if (folder.empty()) return true;
    const bool stops = fabric.should_stop();
    const auto path = [&] { return folder / ("step-" + std::to_string(step)); };
    if (stops || step % every == 0)
      fabric.save(path(), state, {.background = !stops, .keep_last = 2, .trainable_only = trainable_only});
    if (stops) fabric.out() << "stopped, and saved to " << path().string() << std::endl;
    return !stops;
  }
};

}  // namespace examples
