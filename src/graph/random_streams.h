#pragma once

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>

#include <vector>

namespace heddle::graph {

class Recorder;

/// Follows the generators that a recorded function draws from. Setting a generator's state is no operator, so it is
/// inferred: `recompute` winds a generator back and forth, and a program may seed one.
class RandomStreams {
 public:
  explicit RandomStreams(Recorder& recorder) : recorder_(recorder) {}

  /// False if it is followed already.
  bool follow(const at::Generator& generator);
  void before_draw(const at::Generator& generator);
  void after_draw(const at::Generator& generator);
  /// Records what was done to the generators since their last draws, and returns them.
  std::vector<at::Generator> finish();

 private:
  struct Stream {
    at::Generator generator;
    at::Tensor expected;
    /// States that the graph has read.
    std::vector<at::Tensor> marks = {};
  };

  Stream& stream_of(const at::Generator& generator);
  void mark(Stream& stream);
  void record_jump(Stream& stream);

  Recorder& recorder_;
  std::vector<Stream> streams_;
};

}  // namespace heddle::graph
