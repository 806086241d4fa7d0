#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <string>

/// The PNG encoder of miniz, which LibTorch has for its zip archives. It exports the functions, but ships no header.
namespace heddle {

/// miniz writes only 16 bits of the width and the height.
inline constexpr std::int64_t kLongestPngSide = 65535;

/// `pixels` are contiguous bytes on the CPU, shaped `[H, W, C]`, with 1 to 4 channels.
std::string encode_png(const at::Tensor& pixels);

}  // namespace heddle
