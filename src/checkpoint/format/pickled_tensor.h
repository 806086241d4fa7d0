#pragma once

#include <functional>
#include <string>

#include "checkpoint/format/foreign_tensor.h"
#include "checkpoint/format/pickle.h"

/// The calls by which PyTorch's pickles rebuild a tensor.
namespace heddle::checkpoint {

/// Finds a storage in the file, by its key.
using LocateStorage = std::function<Record(const std::string&)>;

/// Of any sort, whether or not Heddle can read it.
bool is_tensor(PickleValue value);

/// As much as it takes to tell a weight from a loss or a generator's state.
struct TensorOutline {
  bool has_dimensions = false;
  bool is_floating = false;
};
TensorOutline outline_of(PickleValue value);

/// Gives an `unreadable_tensor` for anything but a dense tensor of a known dtype. Throws if the file is damaged.
StoredTensor tensor_of(const std::string& name, PickleValue value, const LocateStorage& locate);

/// The size of the elements of a class such as torch.FloatStorage.
std::size_t element_bytes(PickleValue storage_class);

}  // namespace heddle::checkpoint
