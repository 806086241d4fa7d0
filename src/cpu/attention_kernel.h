#pragma once

#include <c10/util/ArrayRef.h>

#include <array>
#include <cstdint>
#include <optional>

#include "cpu/product_block.h"

namespace heddle {

/// Scaled dot-product attention in fp32, without dropout. A block of queries keeps its scores in the cache.
struct Attention {
  /// An array of [samples, heads, positions, features]. Those that are written have adjacent features.
  struct Heads {
    float* data = nullptr;
    std::array<std::int64_t, 4> strides = {};

    [[nodiscard]] FloatMatrix at(std::int64_t sample, std::int64_t head) const {
      if (data == nullptr) return {};
      return {data + (sample * strides[0]) + (head * strides[1]), strides[2], strides[3]};
    }
  };

  /// The order of the arrays that are passed. The mask may be null, and has keys for features. The logarithms of the
  /// softmax's sums have one feature.
  enum Array : std::uint8_t {
    kQuery,
    kKey,
    kValue,
    kMask,
    kLogSums,
    kOutput,
    kOfOutput,
    kOfQuery,
    kOfKey,
    kOfValue,
    kArrays
  };
  using Arrays = std::array<Heads, kArrays>;

  /// From the sizes of those three. Empty where LibTorch's kernel is as fast.
  static std::optional<Attention> of(c10::IntArrayRef query, c10::IntArrayRef key, c10::IntArrayRef value,
                                     bool is_causal, std::optional<double> scale);

  /// Writes `kOutput` and `kLogSums`.
  void forward(const Arrays& arrays) const;
  /// Writes the last three, which are gradients.
  void backward(const Arrays& arrays) const;

  std::int64_t samples;
  std::int64_t heads;
  /// Divides `heads`.
  std::int64_t key_heads;
  std::int64_t queries;
  std::int64_t keys;
  std::int64_t features;
  bool is_causal;
  float scale;
};

}  // namespace heddle
