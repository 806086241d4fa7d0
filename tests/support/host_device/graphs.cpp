#include <c10/util/ScopeExit.h>

#include <atomic>
#include <vector>

#include "device/device_graph.h"
#include "support/host_device/parts.h"

namespace heddle::testing::host_device {
namespace {

std::atomic<std::int64_t> replay_count = 0;

/// Its kernels hold raw addresses and copies of the host's numbers, as CUDA's do.
struct Graph final : DeviceGraph {
  ~Graph() override {
    enqueue(stream, [until_done = std::move(memory)] {});
  }

  void replay() override {
    ++replay_count;
    stream = current_stream();
    for (const auto& action : actions) action();
  }

  std::vector<std::function<void()>> actions;
  std::vector<std::shared_ptr<void>> memory;
  c10::Stream stream = current_stream();
};

thread_local Graph* being_captured = nullptr;

class Pool final : public DeviceGraphPool {
  std::shared_ptr<DeviceGraph> capture(c10::function_ref<void()> work) override {
    TORCH_CHECK(current_stream().id() != 0, "hostdev cannot capture its default stream");
    const auto graph = std::make_shared<Graph>();
    being_captured = graph.get();
    const auto end = c10::make_scope_exit([] { being_captured = nullptr; });
    work();
    return graph;
  }
};

}  // namespace

bool is_capturing() { return being_captured != nullptr; }

void at_each_replay(std::function<void()> action) { being_captured->actions.push_back(std::move(action)); }

void keep_for_graph(std::shared_ptr<void> memory) { being_captured->memory.push_back(std::move(memory)); }

std::int64_t graph_replays() { return replay_count; }

void register_graphs() {
  device_graph_pool_of(kType) = [] { return std::make_shared<Pool>(); };
}

}  // namespace heddle::testing::host_device
