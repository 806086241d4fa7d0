#include "cpu/direct_convolution.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "compat/parallel.h"
#include "cpu/column_sums.h"
#include "cpu/product_block.h"
#include "cpu/scratch.h"
#include "cpu/transpose.h"

namespace heddle {
namespace {

constexpr std::int64_t kPanel = ProductBlock::kMostColumns;
constexpr std::int64_t kSlice = 128;  // rows of a panel that stay in L1
constexpr std::int64_t kFewChannels = 2 * ProductBlock::kTileRows;
constexpr std::int64_t kLeastConvolvedPerThread = std::int64_t{1} << 18;

/// Joins terms that follow each other in memory, so that few channels still make a long sum.
void append_term(std::vector<ProductBlock::Term>& terms, const ProductBlock::Term& term, std::int64_t left_stride) {
  ProductBlock::Term* last = terms.empty() ? nullptr : &terms.back();
  if (last != nullptr && last->left + (last->depth * left_stride) == term.left &&
      last->right + (last->depth * kPanel) == term.right) {
    last->depth += term.depth;
  } else {
    terms.push_back(term);
  }
}

/// The first `i` below `count` for which `start + i * step` is from 0 and below `size`, and the end of those. Or zeros.
std::array<std::int64_t, 2> steps_inside(std::int64_t start, std::int64_t step, std::int64_t count, std::int64_t size) {
  const std::int64_t first = start >= 0 ? 0 : divide_up(-start, step);
  const std::int64_t end = start + ((count - 1) * step) < size ? count : divide_up(size - start, step);
  return {first < end ? first : 0, first < end ? end : 0};
}

}  // namespace

/// Forward and the input's gradient are one sum: each place of a map gets a product for each of its links.
struct DirectConvolution::Gathering {
  bool is_backward;
  const float* source;
  ConvolutionShape::Pair source_sizes;
  std::int64_t source_channels;
  const float* bias;
  float* result;
  std::int64_t result_channels;
};

/// Consecutive columns of one row of an output map, or consecutive samples at one position.
struct DirectConvolution::Run {
  std::int64_t sample;
  std::int64_t y;
  std::int64_t x;
  std::int64_t length;
};

DirectConvolution::DirectConvolution(const ConvolutionShape& shape, std::int64_t filters)
    : DirectConvolution(shape, filters, shape.channels) {
  if (shape.channels >= kFewChannels || shape.kernel[1] == 1 || shape.dilation[1] > 1) return;
  ConvolutionShape wide = shape;
  for (const int axis : {0, 1}) wide.input[axis] += 2 * std::exchange(wide.padding[axis], 0);
  wide.channels *= std::exchange(wide.kernel[1], 1);
  rows_as_taps_.reset(new DirectConvolution(wide, filters, shape.channels));
}

DirectConvolution::DirectConvolution(const ConvolutionShape& shape, std::int64_t filters, std::int64_t pixel_stride)
    : shape_(shape),
      filters_(filters),
      pixel_stride_(pixel_stride),
      sums_along_rows_(shape.output[1] >= std::min<std::int64_t>(shape.samples, 7)),
      multiply_adds_(shape.samples * shape.positions() * shape.taps() * shape.channels * filters) {
  for (const int axis : {0, 1}) {
    for (std::int64_t tap = 0; tap < shape.kernel[axis]; ++tap) {
      reach_[axis].push_back(steps_inside((tap * shape.dilation[axis]) - shape.padding[axis], shape.stride[axis],
                                          shape.output[axis], shape.input[axis]));
    }
  }
}

void DirectConvolution::find_links(int axis, std::int64_t place, bool backward, std::vector<Link>& links) const {
  const std::int64_t stride = shape_.stride[axis];
  const std::int64_t dilation = shape_.dilation[axis];
  links.clear();
  if (backward) {
    std::int64_t at = place + shape_.padding[axis];
    for (std::int64_t tap = 0; tap < shape_.kernel[axis] && at >= 0; ++tap, at -= dilation) {
      const std::int64_t position = stride == 1 ? at : at / stride;
      if (position * stride == at && position < shape_.output[axis]) links.push_back({tap, position});
    }
    return;
  }
  const std::int64_t start = (place * stride) - shape_.padding[axis];
  const auto [first, end] = steps_inside(start, dilation, shape_.kernel[axis], shape_.input[axis]);
  const std::int64_t count = axis == 1 && dilation == 1 ? end - first : 1;
  for (std::int64_t tap = first; tap < end; tap += count) links.push_back({tap, start + (tap * dilation), count});
}

bool DirectConvolution::is_used(std::int64_t tap) const {
  return reach_[0][tap / shape_.kernel[1]][1] > 0 && reach_[1][tap % shape_.kernel[1]][1] > 0;
}

/// `pack` writes the weights for some channels of the result as [taps, source channels, panel].
template <class Pack>
void DirectConvolution::gather(const Gathering& job, const Pack& pack) const {
  const std::int64_t height = (job.is_backward ? shape_.input : shape_.output)[0];
  const std::int64_t width = (job.is_backward ? shape_.input : shape_.output)[1];
  const std::int64_t depth = job.source_channels;
  const std::int64_t source_stride = job.source_sizes[0] * job.source_sizes[1] * depth;
  // Several tiles of rows share the cost of listing their terms.
  const std::int64_t rows = (depth < kFewChannels ? 6 : 2) * ProductBlock::kTileRows;
  const std::int64_t groups = divide_up(shape_.samples, rows);
  const std::int64_t tasks = divide_up(job.result_channels, kPanel) * groups * height;
  const std::int64_t threads = threads_for(multiply_adds_, kLeastConvolvedPerThread);
  in_parallel(tasks, tasks / threads, [&](std::int64_t first, std::int64_t end) {
    const Scratch<float> weights(shape_.taps() * depth * kPanel);
    std::vector<ProductBlock::Term> terms;
    std::array<std::vector<Link>, 2> links;
    for (std::int64_t task = first; task < end; ++task) {
      const std::int64_t channel = task / (groups * height) * kPanel;
      const std::int64_t columns = std::min(kPanel, job.result_channels - channel);
      if (task == first || task % (groups * height) == 0) pack(channel, columns, weights.data());
      const std::int64_t sample = task / height % groups * rows;
      const std::int64_t y = task % height;
      find_links(0, y, job.is_backward, links[0]);
      for (std::int64_t x = 0; x < width; ++x) {
        find_links(1, x, job.is_backward, links[1]);
        terms.clear();
        for (const Link& down : links[0]) {
          for (const Link& across : links[1]) {
            const std::int64_t place = (down.place * job.source_sizes[1]) + across.place;
            const std::int64_t tap = (down.tap * shape_.kernel[1]) + across.tap;
            append_term(terms,
                        {job.source + (sample * source_stride) + (place * depth),
                         weights.data() + (tap * depth * kPanel), across.count * depth},
                        1);
          }
        }
        multiply_block(
            {.terms = terms,
             .left_row_stride = source_stride,
             .left_column_stride = 1,
             .addend = FloatMatrix{job.bias, 0, 1}.from(0, channel),
             .result = job.result + (((((sample * height) + y) * width) + x) * job.result_channels) + channel,
             .result_stride = height * width * job.result_channels,
             .rows = std::min(rows, shape_.samples - sample),
             .columns = columns});
      }
    }
  });
}

void DirectConvolution::forward(const float* input, const float* weight, const float* bias, float* output) const {
  const std::int64_t channels = shape_.channels;
  const std::int64_t taps = shape_.taps();
  const auto pack = [&](std::int64_t filter, std::int64_t columns, float* to) {
    const FloatMatrix all{weight + (filter * channels * taps), 1, channels * taps};
    if (taps == 1) return pack_right(all, channels, columns, to);
    constexpr std::int64_t kAtOnce = 16;
    const Scratch<float> by_channel(kAtOnce * taps * kPanel);
    for (std::int64_t first = 0; first < channels; first += kAtOnce) {
      const std::int64_t count = std::min(kAtOnce, channels - first);
      pack_right(all.from(first * taps, 0), count * taps, columns, by_channel.data());
      for (std::int64_t tap = 0; tap < taps; ++tap) {
        if (!is_used(tap)) continue;
        pack_right({by_channel.data() + (tap * kPanel), taps * kPanel, 1}, count, columns,
                   to + (((tap * channels) + first) * kPanel));
      }
    }
  };
  gather({/*is_backward=*/false, input, shape_.input, channels, bias, output, filters_}, pack);
}

void DirectConvolution::backward_to_input(const float* of_output, const float* weight, float* of_input) const {
  const std::int64_t taps = shape_.taps();
  const FloatMatrix first_taps{weight, shape_.channels * taps, taps};
  const auto pack = [&](std::int64_t channel, std::int64_t columns, float* to) {
    constexpr std::int64_t kAtOnce = 8;  // filters, whose weights stay in L1 from one tap to the next
    for (std::int64_t filter = 0; filter < filters_; filter += kAtOnce) {
      FloatMatrix of_tap = first_taps.from(filter, channel);
      for (std::int64_t tap = 0; tap < taps; ++tap, ++of_tap.data) {
        if (is_used(tap))
          pack_right(of_tap, std::min(kAtOnce, filters_ - filter), columns,
                     to + (((tap * filters_) + filter) * kPanel));
      }
    }
  };
  gather({/*is_backward=*/true, of_output, shape_.output, filters_, nullptr, of_input, shape_.channels}, pack);
}

void DirectConvolution::add_runs(const std::vector<Run>& runs, const float* input, const float* packed,
                                 std::int64_t columns, float* sums) const {
  const std::int64_t channels = shape_.channels;
  const std::int64_t along = pixel_stride_ * (sums_along_rows_ ? shape_.stride[1] : shape_.pixels());
  std::vector<ProductBlock::Term> terms;
  for (std::int64_t tap = 0; tap < shape_.taps(); ++tap) {
    const std::int64_t down = tap / shape_.kernel[1];
    const std::int64_t across = tap % shape_.kernel[1];
    terms.clear();
    const float* right = packed;
    for (const Run& run : runs) {
      const std::int64_t first = std::max(run.x, reach_[1][across][0]);
      const std::int64_t end = std::min(run.x + (sums_along_rows_ ? run.length : 1), reach_[1][across][1]);
      const std::int64_t y = shape_.pixel_at(0, down, run.y);
      if (first < end && y != ConvolutionShape::kPadding) {
        const std::int64_t pixel =
            (((run.sample * shape_.input[0]) + y) * shape_.input[1]) + shape_.pixel_at(1, across, first);
        append_term(terms,
                    {input + (pixel * pixel_stride_), right + ((first - run.x) * kPanel),
                     sums_along_rows_ ? end - first : run.length},
                    along);
      }
      right += run.length * kPanel;
    }
    if (terms.empty()) continue;
    float* result = sums + (tap * kPanel);
    const std::int64_t stride = shape_.taps() * kPanel;
    multiply_block({terms, 1, along, {result, stride, 1}, result, stride, channels, columns});
  }
}

void DirectConvolution::sum_part(std::int64_t part, std::int64_t parts, const float* of_output, const float* input,
                                 std::int64_t columns, float* sums) const {
  const auto [height, width] = shape_.output;
  const std::int64_t lines = height * (sums_along_rows_ ? shape_.samples : width);
  const std::int64_t line_length = sums_along_rows_ ? width : shape_.samples;
  const std::int64_t along = filters_ * (sums_along_rows_ ? 1 : shape_.positions());
  alignas(64) std::array<float, kSlice * kPanel> slice;  // NOLINT(*-member-init)
  std::vector<Run> runs;
  std::int64_t filled = 0;
  for (std::int64_t line = lines * part / parts; line < lines * (part + 1) / parts; ++line) {
    for (std::int64_t at = 0; at < line_length; at += kSlice) {
      const std::int64_t length = std::min(kSlice, line_length - at);
      if (filled + length > kSlice) {
        add_runs(runs, input, slice.data(), columns, sums);
        runs.clear();
        filled = 0;
      }
      const Run& run = runs.emplace_back(sums_along_rows_ ? Run{line / height, line % height, at, length}
                                                          : Run{at, line / width, line % width, length});
      const std::int64_t position = (((run.sample * height) + run.y) * width) + run.x;
      pack_right({of_output + (position * filters_), along, 1}, length, columns, slice.data() + (filled * kPanel));
      filled += length;
    }
  }
  add_runs(runs, input, slice.data(), columns, sums);
}

void DirectConvolution::backward_to_few_channels(const float* of_output, const float* input, float* of_weight) const {
  const std::int64_t channels = shape_.channels;
  const auto [height, width] = shape_.input;
  const auto [top, left] = shape_.padding;
  const std::int64_t line = (width + (2 * left)) * channels;
  const std::int64_t plane = (height + (2 * top)) * line;
  const Scratch<float> padded(shape_.samples * plane);
  in_parallel(shape_.samples, 1 + (kLeastConvolvedPerThread / 16 / plane), [&](std::int64_t first, std::int64_t end) {
    std::fill(padded.data() + (first * plane), padded.data() + (end * plane), 0.0F);
    for (std::int64_t y = first * shape_.input[0]; y < end * shape_.input[0]; ++y) {
      float* to = padded.data() + (y / shape_.input[0] * plane) + (((y % shape_.input[0]) + shape_.padding[0]) * line);
      std::copy_n(input + (y * shape_.input[1] * channels), shape_.input[1] * channels,
                  to + (shape_.padding[1] * channels));
    }
  });
  const Scratch<float> by_column(filters_ * channels * shape_.taps());
  rows_as_taps_->backward_to_weight(of_output, padded.data(), by_column.data());
  const auto [rows, columns] = shape_.kernel;
  for (std::int64_t filter = 0; filter < filters_; ++filter) {
    const std::int64_t start = filter * channels * shape_.taps();
    transpose(by_column.data() + start, channels * rows, of_weight + start, columns, columns, channels * rows,
              sizeof(float));
  }
}

void DirectConvolution::backward_to_weight(const float* of_output, const float* input, float* of_weight) const {
  if (rows_as_taps_) return backward_to_few_channels(of_output, input, of_weight);
  const std::int64_t per_filter = shape_.channels * shape_.taps();
  const std::int64_t count = filters_ * per_filter;
  const std::int64_t panels = divide_up(filters_, kPanel);
  const std::int64_t threads = threads_for(multiply_adds_, kLeastConvolvedPerThread);
  // Panels that are too few to share evenly are summed in parts.
  const std::int64_t parts = panels >= 4 * threads ? 1 : threads / std::gcd(threads, panels);
  const Scratch<float> later_parts((parts - 1) * count);
  in_parallel(parts * panels, parts * panels / threads, [&](std::int64_t first, std::int64_t end) {
    const Scratch<float> sums(per_filter * kPanel);
    for (std::int64_t task = first; task < end; ++task) {
      const std::int64_t part = task / panels;
      const std::int64_t filter = task % panels * kPanel;
      const std::int64_t columns = std::min(kPanel, filters_ - filter);
      std::fill_n(sums.data(), per_filter * kPanel, 0.0F);
      sum_part(part, parts, of_output + filter, input, columns, sums.data());
      float* whole = part == 0 ? of_weight : later_parts.data() + ((part - 1) * count);
      transpose(sums.data(), kPanel, whole + (filter * per_filter), per_filter, per_filter, columns, sizeof(float));
    }
  });
  for (std::int64_t part = 1; part < parts; ++part)
    add_floats(later_parts.data() + ((part - 1) * count), count, of_weight);
}

}  // namespace heddle
