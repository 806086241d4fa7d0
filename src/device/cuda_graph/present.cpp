#include <ATen/cuda/CUDAGraph.h>

#include <vector>

#include "device/device_graph.h"

namespace heddle {
namespace {

struct CudaGraph final : DeviceGraph {
  void replay() override { graph.replay(); }

  at::cuda::CUDAGraph graph;
};

class CudaGraphPool final : public DeviceGraphPool {
  std::shared_ptr<DeviceGraph> capture(c10::function_ref<void()> work) override {
    // The allocator ends a pool with its last graph, and its name must then not be used again.
    std::erase_if(graphs_, [](const std::weak_ptr<CudaGraph>& graph) { return graph.expired(); });
    if (graphs_.empty()) name_ = at::cuda::graph_pool_handle();
    const auto captured = std::make_shared<CudaGraph>();
    // Loaders and the log call CUDA from other threads meanwhile.
    captured->graph.capture_begin(name_, cudaStreamCaptureModeThreadLocal);
    try {
      work();
    } catch (...) {
      abandon(captured->graph);
      throw;
    }
    captured->graph.capture_end();
    graphs_.push_back(captured);
    return captured;
  }

  static void abandon(at::cuda::CUDAGraph& graph) try {
    graph.capture_end();
  } catch (const c10::Error&) {  // NOLINT(bugprone-empty-catch): it only says that the capture had failed
  }

  c10::MempoolId_t name_;
  std::vector<std::weak_ptr<CudaGraph>> graphs_;
};

}  // namespace

MakeDeviceGraphPool cuda_graph_pool() {
  return [] { return std::make_shared<CudaGraphPool>(); };
}

}  // namespace heddle
