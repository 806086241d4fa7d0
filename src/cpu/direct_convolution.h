#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "cpu/convolution_shape.h"

namespace heddle {

/// An fp32 convolution of one group, on maps whose channels are innermost and weights in their usual order. It works on
/// one position of several samples at once, so it gathers no patches and never multiplies by padding.
class DirectConvolution {
 public:
  DirectConvolution(const ConvolutionShape& shape, std::int64_t filters);

  /// `bias` may be null.
  void forward(const float* input, const float* weight, const float* bias, float* output) const;
  void backward_to_input(const float* of_output, const float* weight, float* of_input) const;
  void backward_to_weight(const float* of_output, const float* input, float* of_weight) const;

 private:
  /// Along one axis, a tap and the place in the other map that it joins to this one, and so for `count` neighbours.
  struct Link {
    std::int64_t tap;
    std::int64_t place;
    std::int64_t count = 1;
  };
  struct Gathering;
  struct Run;

  DirectConvolution(const ConvolutionShape& shape, std::int64_t filters, std::int64_t pixel_stride);

  /// Of an output position, or if it goes `backward`, of a pixel.
  void find_links(int axis, std::int64_t place, bool backward, std::vector<Link>& links) const;
  template <class Pack>
  void gather(const Gathering& job, const Pack& pack) const;
  [[nodiscard]] bool is_used(std::int64_t tap) const;
  /// Adds the products of some runs to `sums`, which is [channels, taps, columns].
  void add_runs(const std::vector<Run>& runs, const float* input, const float* packed, std::int64_t columns,
                float* sums) const;
  void sum_part(std::int64_t part, std::int64_t parts, const float* of_output, const float* input, std::int64_t columns,
                float* sums) const;
  void backward_to_few_channels(const float* of_output, const float* input, float* of_weight) const;

  ConvolutionShape shape_;
  std::int64_t filters_;
  /// In the input, for the weights' gradient.
  std::int64_t pixel_stride_;
  /// A few channels do not fill a tile. This one takes those of a whole row of taps for one pixel's, on padded maps.
  std::unique_ptr<const DirectConvolution> rows_as_taps_;
  /// For each axis and tap, the first output position at which it meets a pixel, and the end of those.
  std::array<std::vector<std::array<std::int64_t, 2>>, 2> reach_;
  /// The weights' gradient is summed along the maps' rows, or if those are short, along the samples.
  bool sums_along_rows_;
  std::int64_t multiply_adds_;
};

}  // namespace heddle
