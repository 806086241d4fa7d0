#pragma once

#include <memory>
#include <vector>

#include "device/device_graph.h"
#include "graph/runner.h"

namespace heddle::graph {

/// The parts of one graph that run as device graphs. Each run of that graph calls them all, in order. The first run
/// warms the kernels up, the second captures them, and later ones replay them.
class ReplayedSegments {
 public:
  struct Input {
    /// It has the same address in every run. Others are copied to a buffer, and are never written.
    bool is_fixed;
    bool is_written;
  };

  explicit ReplayedSegments(DeviceGraphPools::Entry device) : device_(std::move(device)) {}

  /// Returns its number. The outputs that `leave` get memory of their own, and the others last only for the run.
  std::size_t add(Graph graph, std::vector<Input> inputs, std::vector<bool> leave);
  std::vector<at::Tensor> run(std::size_t number, std::vector<at::Tensor> inputs);

 private:
  enum class Mode : std::uint8_t { kWarmUp, kCapture, kReplay, kOperators };

  struct Segment {
    Runner runner;
    std::vector<Input> inputs;
    std::vector<bool> leave;

    std::shared_ptr<DeviceGraph> graph = {};
    /// Of the fixed inputs.
    std::vector<const void*> addresses = {};
    /// For the others.
    std::vector<at::Tensor> buffers = {};
    /// These own no memory, so that other graphs of the pool can use it between runs.
    std::vector<at::Tensor> outputs = {};
  };

  void begin_run();
  [[nodiscard]] bool can_use_graph(const Segment& segment, const std::vector<at::Tensor>& inputs) const;
  std::vector<at::Tensor> warm_up(const Segment& segment, const std::vector<at::Tensor>& inputs) const;
  std::vector<at::Tensor> capture(Segment& segment, std::vector<at::Tensor> inputs) const;
  static std::vector<at::Tensor> replay(const Segment& segment, const std::vector<at::Tensor>& inputs,
                                        std::vector<at::Tensor> outputs);

  DeviceGraphPools::Entry device_;
  std::vector<Segment> segments_;
  Mode mode_ = Mode::kWarmUp;
  bool is_warm_ = false;
  /// All have graphs from one run. Those of two runs might use each other's memory.
  bool is_captured_ = false;
  int attempts_ = 0;
};

}  // namespace heddle::graph
