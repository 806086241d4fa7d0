#pragma once

#include <filesystem>
#include <functional>
#include <span>
#include <string>
#include <utility>

#include "checkpoint/torch_file.h"
#include "step/runtime.h"

namespace heddle {

using NamedShard = std::pair<std::string, checkpoint::LocalShard>;

/// Has rank 0 `write` the file at `path`, and gives it the tensors whole, one at a time and in order. A value that is
/// not finite is refused if the file exists. Collective; a failure is thrown on all ranks.
void write_on_rank_zero(detail::Runtime& job, const std::filesystem::path& path, std::span<const NamedShard> shards,
                        const Call& call, const std::function<void(const checkpoint::TensorValues&)>& write);

}  // namespace heddle
