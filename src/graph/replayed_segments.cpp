#include "graph/replayed_segments.h"

#include <ATen/ops/_foreach_copy.h>
#include <ATen/ops/empty.h>
#include <c10/core/DeviceGuard.h>

#include <algorithm>

#include "base/text.h"
#include "compat/dispatch_keys.h"
#include "compat/storage.h"
#include "device/stream.h"

namespace heddle::graph {
namespace {

constexpr int kMostAttempts = 8;

/// From its first element to its last. Copies between such vectors can share one launch.
at::Tensor memory_of(const at::Tensor& tensor) {
  const std::int64_t length = Layout::of(tensor, 0).bytes() / tensor.element_size();
  return tensor_on(tensor.storage(), tensor.scalar_type(), {length}, {1}, tensor.storage_offset());
}

at::Tensor laid_out_like(const at::Tensor& tensor) {
  const Layout layout = Layout::of(tensor, origin_of(tensor));
  return layout.tensor_on(at::empty({layout.bytes()}, tensor.options().dtype(at::kByte)).storage(), 0);
}

class Copies {
 public:
  void add(const at::Tensor& from, const at::Tensor& to) {
    from_.push_back(memory_of(from));
    to_.push_back(memory_of(to));
  }
  void launch() const {
    if (!to_.empty()) at::_foreach_copy_(to_, from_);
  }

 private:
  std::vector<at::Tensor> from_;
  std::vector<at::Tensor> to_;
};

}  // namespace

std::size_t ReplayedSegments::add(Graph graph, std::vector<Input> inputs, std::vector<bool> leave) {
  segments_.push_back({Runner(std::move(graph)), std::move(inputs), std::move(leave)});
  return segments_.size() - 1;
}

void ReplayedSegments::begin_run() {
  if (!is_warm_ || is_captured_) {
    mode_ = is_warm_ ? Mode::kReplay : Mode::kWarmUp;
    return;
  }
  for (Segment& segment : segments_) segment.graph.reset();
  if (attempts_ == kMostAttempts)
    device_.announce("its tensors keep moving, or an argument shares memory with a tensor that it writes");
  attempts_ = std::min(attempts_, kMostAttempts) + 1;
  mode_ = attempts_ > kMostAttempts ? Mode::kOperators : Mode::kCapture;
}

bool ReplayedSegments::can_use_graph(const Segment& segment, const std::vector<at::Tensor>& inputs) const {
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    if (segment.inputs[i].is_fixed) {
      if (mode_ == Mode::kReplay && inputs[i].const_data_ptr() != segment.addresses[i]) return false;
      continue;
    }
    // A copy would miss the write.
    for (std::size_t other = 0; other < inputs.size(); ++other) {
      if (segment.inputs[other].is_written && inputs[i].is_alias_of(inputs[other])) return false;
    }
  }
  return true;
}

std::vector<at::Tensor> ReplayedSegments::warm_up(const Segment& segment, const std::vector<at::Tensor>& inputs) const {
  // Libraries make their handles and workspaces for each stream, and cannot during a capture.
  std::vector<at::Tensor> outputs;
  device_.aside([&] { outputs = segment.runner.run(inputs); });
  std::ranges::for_each(outputs, keep_for_current_stream);
  return outputs;
}

std::vector<at::Tensor> ReplayedSegments::capture(Segment& segment, std::vector<at::Tensor> inputs) const {
  segment.addresses.assign(inputs.size(), nullptr);
  segment.buffers.assign(inputs.size(), {});
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    if (segment.inputs[i].is_fixed) {
      segment.addresses[i] = inputs[i].const_data_ptr();
    } else {
      inputs[i] = segment.buffers[i] = laid_out_like(inputs[i]);
    }
  }
  std::vector<at::Tensor> outputs;
  device_.aside([&] { segment.graph = device_.pool->capture([&] { outputs = segment.runner.run(inputs); }); });
  segment.outputs.resize(outputs.size());
  std::ranges::transform(outputs, segment.outputs.begin(), [](const at::Tensor& output) {
    return Layout::of(output, 0).tensor_on(borrow(output.storage()), 0);
  });
  return outputs;
}

std::vector<at::Tensor> ReplayedSegments::replay(const Segment& segment, const std::vector<at::Tensor>& inputs,
                                                 std::vector<at::Tensor> outputs) {
  Copies in;
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    if (!segment.inputs[i].is_fixed) in.add(inputs[i], segment.buffers[i]);
  }
  in.launch();
  segment.graph->replay();
  Copies out;
  for (std::size_t i = 0; i < outputs.size(); ++i) {
    if (!segment.leave[i]) continue;
    at::Tensor own = laid_out_like(outputs[i]);
    out.add(outputs[i], own);
    outputs[i] = std::move(own);
  }
  out.launch();
  return outputs;
}

std::vector<at::Tensor> ReplayedSegments::run(std::size_t number, std::vector<at::Tensor> inputs) {
  const ThreadKeysGuard below_autograd(kernel_keys());
  const c10::DeviceGuard on_device(device_.stream.device());
  if (number == 0) begin_run();
  Segment& segment = segments_[number];
  const bool is_last = number + 1 == segments_.size();
  if (mode_ == Mode::kWarmUp) {
    std::vector<at::Tensor> outputs = warm_up(segment, inputs);
    is_warm_ = is_last;
    return outputs;
  }
  if (mode_ != Mode::kOperators && !can_use_graph(segment, inputs)) {
    mode_ = Mode::kOperators;
    is_captured_ = false;
  }
  if (mode_ == Mode::kOperators) return segment.runner.run(std::move(inputs));
  if (mode_ == Mode::kReplay) return replay(segment, inputs, segment.outputs);

  std::vector<at::Tensor> outputs;
  try {
    outputs = capture(segment, inputs);
  } catch (const c10::Error& error) {
    device_.announce(concat("capturing one failed: ", error.what_without_backtrace()));
    mode_ = Mode::kOperators;
    attempts_ = kMostAttempts + 1;
    return segment.runner.run(std::move(inputs));
  }
  is_captured_ = is_last;
  return replay(segment, inputs, std::move(outputs));
}

}  // namespace heddle::graph
