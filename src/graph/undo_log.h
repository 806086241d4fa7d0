#pragma once

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>

#include <cstdint>
#include <vector>

#include "graph/evidence.h"

namespace heddle::graph {

at::Tensor state_of(const at::Generator& generator);
void set_state(const at::Generator& generator, const at::Tensor& state);

/// The memory and the generators that a dry run found, as they were before it.
class UndoLog {
 public:
  /// Keeps the storage alive. Storages are numbered in the order of these calls.
  void add(const c10::Storage& storage);
  void before_write(std::size_t index, c10::ScalarType dtype);
  void add(const at::Generator& generator);

  [[nodiscard]] bool is_written(std::size_t index) const { return memory_[index].written_as.has_value(); }
  /// Whether the program has dropped the storage. If so, this replaces it by its copy, as borrowed memory may be gone.
  bool adopt_if_dropped(std::size_t index);
  [[nodiscard]] const c10::Storage& storage(std::size_t index) const { return memory_[index].storage; }

  /// Notes what has been written, and puts everything back. False if memory had changed that no operator wrote to.
  bool undo(Evidence& evidence) const;

 private:
  struct Memory {
    c10::Storage storage;
    at::Tensor copy = {};
    std::optional<c10::ScalarType> written_as = {};
  };

  std::vector<Memory> memory_;
  std::vector<std::pair<at::Generator, at::Tensor>> generators_;
  std::size_t bytes_copied_ = 0;
};

}  // namespace heddle::graph
