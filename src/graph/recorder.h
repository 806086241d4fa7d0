#pragma once

#include <memory>
#include <optional>
#include <span>
#include <stdexcept>
#include <string>
#include <unordered_map>
#include <vector>

#include "compat/operator_tap.h"
#include "graph/capture.h"
#include "graph/evidence.h"
#include "graph/graph.h"
#include "graph/random_streams.h"
#include "graph/undo_log.h"

namespace heddle::graph {

struct LocalMemory {
  ValueId value;
  WeakStorage storage;
  std::int64_t origin;
};

/// What a `Recorder` has found. The graph's inputs are the arguments, and then the captures.
struct Recording {
  Graph graph;
  std::vector<bool> writes_argument;
  std::vector<Capture> captures;
  /// Has the captures' storages, in the same order.
  UndoLog undo_log;
  std::vector<at::Generator> generators;
  /// The objects that routines refer to.
  std::vector<std::weak_ptr<void>> owners;
  /// The values that are not captures.
  std::vector<LocalMemory> made;
  Evidence evidence;
  /// Why the graph does not stand for later calls of the function. It completes "the function ...".
  std::optional<std::string> obstacle;
  /// False if it does not even stand for this call.
  bool is_whole = true;
};

/// Ends a recording that cannot go on.
struct Refusal : std::runtime_error {
  using std::runtime_error::runtime_error;
};

/// While it lives, it adds to a `Recording` each operator that this thread runs.
class Recorder final : public OperatorTap {
 public:
  /// It follows `generators` from the start, and others from their first draw.
  Recorder(Recording& recording, std::span<const at::Tensor> arguments, std::span<const at::Generator> generators);
  ~Recorder() = default;

  static Recorder* active() { return static_cast<Recorder*>(OperatorTap::active()); }

  /// Adds a routine, calls its stand-in, and returns what that does. The operators of `body` belong to the routine.
  std::vector<at::Tensor> call(Routine routine, std::vector<at::Tensor> arguments = {},
                               const std::function<void()>& body = {});
  /// Declares a tensor that has no values. `zero` stands for its `zero_`, and any other use is refused with `cause`.
  void add_opaque(const at::Tensor& tensor, Routine zero, const char* cause);
  /// The recording is good only as long as `owner` lives.
  void depend_on(std::weak_ptr<void> owner) { recording_.owners.push_back(std::move(owner)); }

  /// Whether the tensor's memory is an argument's, or was made during the recording.
  [[nodiscard]] bool is_local(const at::Tensor& tensor) const;
  /// Notes an obstacle, and goes on.
  void object(const std::string& cause);
  [[noreturn]] void refuse(const std::string& cause) override;

  void finish(std::span<const at::Tensor> outputs);

  /// Called before each operator that is not in a routine's body. It may add routines.
  std::function<void()> before_operator;

 private:
  enum class Source : std::uint8_t { kArgument, kCapture, kNode, kRoutine, kOpaque };
  struct Memory {
    WeakStorage storage;
    Source source;
    ValueId value;
    /// Among the arguments, the captures or the opaque tensors.
    std::size_t index;
    std::int64_t origin;
    /// Its values come from a stand-in, so a real run would have others.
    bool is_pretended = source == Source::kRoutine;
  };
  struct Opaque {
    Routine zero;
    const char* cause;
    Layout layout;
  };

  void on_call(const c10::OperatorHandle& op, torch::jit::Stack& stack) override;
  bool zeroes_opaque(const c10::OperatorHandle& op, std::span<const c10::IValue> arguments);
  /// Whether any of the arguments has pretended values.
  bool is_given_pretended(std::span<const c10::IValue> arguments);
  void check_for_host_reads(const c10::OperatorHandle& op, std::span<const c10::IValue> arguments, bool pretends);
  void require_plain(const at::Tensor& tensor);
  ValueId add_value(const at::Tensor& tensor, Source source, std::size_t index = 0);
  ValueId add_result(const at::Tensor& tensor, Source source);
  const Memory& memory_of(const at::Tensor& tensor);
  Operand operand_for(const at::Tensor& tensor, bool is_written = false);
  Argument argument_for(const c10::IValue& value, bool is_written);
  at::Generator generator_for(std::span<const c10::IValue> arguments);

  Recording& recording_;
  Graph& graph_;
  std::unordered_map<const c10::StorageImpl*, Memory> memory_;
  std::unordered_map<TensorId, WeakTensor> holders_;
  std::vector<Opaque> opaque_;
  bool is_in_body_ = false;
  RandomStreams streams_{*this};
};

}  // namespace heddle::graph
