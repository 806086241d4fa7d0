#pragma once

#include <optional>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include "compat/operator_watch.h"
#include "compat/storage.h"
#include "compat/tensor.h"
#include "graph/graph.h"

namespace heddle::graph {

/// What a `Tracer` has found. The graph's inputs are the arguments, the weights, and then the constants.
struct Traced {
  Graph graph = {.is_above_autograd = true};
  /// Copies of the other tensors that the function used.
  std::vector<at::Tensor> constants = {};
  /// Why the graph does not stand for other inputs. It completes "the model ...".
  std::optional<std::string> obstacle = {};
  /// A custom autograd function's forward pass is in the graph, and its backward pass cannot be.
  bool cuts_gradients = false;
};

/// While it lives, it notes each operator that this thread calls as the program wrote it, views and composite operators
/// included. Unlike a `Recorder`'s graph, that holds on any device and can be differentiated.
class Tracer final : public OperatorWatch {
 public:
  Tracer(Traced& traced, std::span<const at::Tensor> arguments, std::span<const at::Tensor> weights);
  ~Tracer() = default;

  void before(const c10::FunctionSchema& schema, std::span<const c10::IValue> arguments) override;
  void after(std::span<const c10::IValue> results) override;

  /// Ends the tracing.
  void finish(std::span<const at::Tensor> outputs);

 private:
  struct Known {
    WeakTensor tensor;
    const c10::StorageImpl* storage;
    ValueId value;
    bool was_made_without_grad = false;
  };
  struct Memory {
    WeakStorage storage;
    /// It depends on the arguments, the weights or a random draw.
    bool varies = false;
    bool is_written = false;
    std::vector<ValueId> values = {};
    /// The result of an `empty` that no operator has written to yet, and its node.
    at::Tensor unfilled = {};
    std::size_t maker = 0;
  };

  void object(const std::string& cause);
  Memory& memory_of(const at::Tensor& tensor);
  ValueId add_value(const at::Tensor& tensor);
  ValueId add_constant(const at::Tensor& tensor);
  /// Adds an operator that the program did not call, with defaults for its last arguments.
  ValueId insert(const char* name, const char* overload, std::vector<Argument> arguments, std::optional<Layout> result);
  ValueId value_of(const at::Tensor& tensor);
  Operand operand_for(const at::Tensor& tensor, std::optional<c10::ScalarType> cast);
  void keep_raw_values(const at::Tensor& tensor);
  void note_host_read(const c10::IValue& result, bool varies);

  Traced& traced_;
  Graph& graph_;
  std::unordered_map<TensorId, Known> known_;
  std::unordered_map<const c10::StorageImpl*, Memory> memory_;
  /// The nodes of `view`, with the memory of each.
  std::vector<std::pair<std::size_t, const Memory*>> views_;
  /// The call under way.
  std::optional<c10::OperatorHandle> op_;
  std::vector<c10::IValue> arguments_;
  bool has_finished_ = false;
};

}  // namespace heddle::graph
