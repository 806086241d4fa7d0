#pragma once

#include <ATen/core/Tensor.h>

#include <span>
#include <vector>

#include "checkpoint/file.h"
#include "checkpoint/format/pt2/archive.h"

namespace heddle::exported {

/// A tensor on the CPU for each of the archive's weights, and an undefined one for each argument. Tied weights are one
/// tensor. While a model is built in shards, each rank reads only its part of the large ones.
std::vector<at::Tensor> read_weights(const checkpoint::File& file, const checkpoint::pt2::Program& program,
                                     std::span<const std::optional<checkpoint::pt2::Weight>> weights);

}  // namespace heddle::exported
