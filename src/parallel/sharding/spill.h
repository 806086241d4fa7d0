#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>
#include <map>
#include <string_view>

#include "comm/group.h"

namespace heddle {

/// Lets every rank run the constructor of a model that fits on none. Of the large CPU tensors made in `run`, only the
/// most recently used are whole; of the others each rank keeps a part, until an operator needs them again.
/// All ranks must run the same code on the same random numbers. In a group of one it does nothing.
class Spill {
 public:
  Spill(Group& group, std::size_t budget_bytes) : group_(group), budget_bytes_(budget_bytes) {}

  [[nodiscard]] std::size_t budget_bytes() const { return budget_bytes_; }

  void run(const std::function<void()>& work);
  /// Makes `tensor` whole, for use outside of `run`. Returns whether that took the other ranks' parts.
  bool use(const at::Tensor& tensor);
  /// Fills `into` with the elements of a dense tensor from `first` on, which may differ between the ranks. If a large
  /// tensor is in parts it stays so, and the result is true. Any other is made whole, for the caller to copy from.
  bool copy_range(const at::Tensor& tensor, std::int64_t first, const at::Tensor& into);
  /// Whether `load` has read the tensor in parts, and nothing has used it since.
  [[nodiscard]] bool is_as_loaded(const at::Tensor& tensor) const;
  /// Makes whole whatever is still alive, such as buffers.
  void restore_all();

  /// Bytes that every rank can read for itself, as from a file.
  struct Origin {
    std::size_t bytes;
    std::function<void(std::size_t start, void* into, std::size_t count)> read;
    /// Is given this rank's part, and the group whose parts make up the whole, in the order of its ranks.
    std::function<void(std::string_view part, Group& group)> verify;
  };
  /// A storage with those bytes. If they are many, and this thread is in `run`, each rank reads only its part.
  static c10::Storage load(const Origin& origin);

 private:
  class Watch;

  struct Entry {
    c10::weak_intrusive_ptr<c10::StorageImpl> storage;
    std::uint64_t last_use = 0;
    at::Tensor part = {};  // defined while spilled
    bool is_as_loaded = false;
  };

  bool touch(const at::Tensor& tensor);
  bool track(const at::Tensor& tensor);
  void restore(Entry& entry);
  void spill(Entry& entry);
  /// Has `read` fill this rank's part, and takes the storage's memory away. Returns the part without its padding.
  std::string_view keep_part(Entry& entry, const decltype(Origin::read)& read);
  /// Spills entries last used before `keep_from` until the rest fits the budget.
  void enforce_budget(std::uint64_t keep_from);

  Group& group_;
  std::size_t budget_bytes_;
  std::map<const c10::StorageImpl*, Entry> entries_;
  std::uint64_t clock_ = 0;
  std::size_t bytes_since_trim_ = 0;
};

}  // namespace heddle
