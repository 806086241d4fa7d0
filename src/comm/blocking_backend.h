#pragma once

#include <heddle/reduce.h>

#include <cstddef>
#include <span>
#include <torch/csrc/distributed/c10d/Backend.hpp>

namespace heddle {

using WorkPtr = c10::intrusive_ptr<c10d::Work>;

/// A c10d backend for contiguous CPU tensors, whose calls have finished when they return.
class BlockingBackend : public c10d::Backend {
 protected:
  BlockingBackend(int rank, int size) : Backend(rank, size) {}

  [[nodiscard]] const WorkPtr& finished() const { return finished_; }

  static std::span<std::byte> bytes_of(const at::Tensor& tensor) {
    TORCH_CHECK(tensor.is_cpu() && tensor.is_contiguous(), "Heddle's backends take contiguous CPU tensors.");
    return {static_cast<std::byte*>(tensor.data_ptr()), tensor.nbytes()};
  }

  static Reduce reduction_of(const c10d::ReduceOp& op) {
    switch (op.op_) {
      case c10d::ReduceOp::SUM:
        return Reduce::kSum;
      case c10d::ReduceOp::AVG:
        return Reduce::kMean;
      case c10d::ReduceOp::MIN:
        return Reduce::kMin;
      case c10d::ReduceOp::MAX:
        return Reduce::kMax;
      default:
        TORCH_CHECK(false, "Heddle's backends reduce with SUM, AVG, MIN or MAX.");
    }
  }

 private:
  struct FinishedWork final : c10d::Work {
    FinishedWork() { finish(); }
    // LibTorch's own would make a registry for the calling thread, which it never frees.
    bool wait(std::chrono::milliseconds /*timeout*/) override { return true; }
  };

  WorkPtr finished_ = c10::make_intrusive<FinishedWork>();
};

}  // namespace heddle
