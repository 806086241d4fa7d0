#pragma once

#include <functional>
#include <span>
#include <string>
#include <string_view>

#include "checkpoint/file.h"
#include "checkpoint/format/safetensors.h"
#include "checkpoint/local_shard.h"

/// Writes the zip archives of Python's `torch.save` and `torch.export.save`.
namespace heddle::checkpoint {

/// Gives tensor i, packed. It is called once for each, in order.
using TensorValues = std::function<at::Tensor(std::size_t)>;
using AppendBytes = std::function<void(std::string_view)>;
using AddRecord = std::function<void(const std::string& name, std::string_view bytes)>;

void write_zip(const AppendBytes& append, const std::function<void(const AddRecord&)>& add_records);

/// In `pickle`, tensor i must fill the storage "i".
void write_torch_file(const AppendBytes& append, std::string_view pickle, std::size_t tensors,
                      const TensorValues& values);

}  // namespace heddle::checkpoint
