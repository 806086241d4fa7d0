#pragma once

#include <cstdint>
#include <vector>

#include "compat/storage.h"
#include "compat/tensor.h"
#include "graph/layout.h"

namespace heddle::graph {

/// Memory that a recorded function found without being given it: weights, buffers, and tensors that it captured.
/// It is known by its storage, because autograd and `.data()` make new tensors on it unseen. This keeps nothing alive.
class Capture {
 public:
  explicit Capture(const at::Tensor& first_seen);

  /// Notes a tensor through which the function reached the memory.
  void add_holder(const at::Tensor& tensor);
  /// Forgets those that were temporary. Gives any that the function pointed elsewhere its data back, and says so.
  bool settle_holders();

  /// The tensor that was first seen, as it is now. Undefined if the program has since dropped or rebound a holder.
  /// With `only_for_address`, any tensor that starts there will do, which saves making one.
  [[nodiscard]] at::Tensor find(bool only_for_address = false) const;
  /// Lets autograd know of a write.
  void bump_versions() const;

  [[nodiscard]] const Layout& layout() const { return layout_; }
  [[nodiscard]] std::int64_t origin() const { return origin_; }
  [[nodiscard]] const WeakStorage& storage() const { return storage_; }

 private:
  struct Holder {
    WeakTensor tensor;
    Layout layout;
    bool requires_grad;
  };

  [[nodiscard]] bool is_unchanged(const Holder& holder, const at::Tensor& tensor) const;

  WeakStorage storage_;
  std::size_t bytes_;
  std::int64_t origin_;
  Layout layout_;
  std::vector<Holder> holders_;
};

}  // namespace heddle::graph
