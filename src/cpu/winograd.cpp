#include "cpu/winograd.h"

#include <algorithm>
#include <array>
#include <vector>

#include "compat/parallel.h"
#include "cpu/column_sums.h"
#include "cpu/product_block.h"
#include "cpu/scratch.h"
#include "cpu/transpose.h"
#include "cpu/vectorised.h"

namespace heddle {
namespace winograd {
namespace {

constexpr std::int64_t kColumns = ProductBlock::kMostColumns;
constexpr std::int64_t kTilesAtOnce = 8 * ProductBlock::kTileRows;
constexpr int kPoints = 16;

template <int Size>
using Line = std::array<float, Size>;

// Each transform along one axis. The last two are the adjoints of those of results and weights.
[[gnu::always_inline]] inline Line<4> of_pixels(Line<4> x) {
  return {x[0] - x[2], x[1] + x[2], x[2] - x[1], x[1] - x[3]};
}
[[gnu::always_inline]] inline Line<4> of_taps(Line<3> x) {
  return {x[0], (x[0] + x[2] + x[1]) / 2, (x[0] + x[2] - x[1]) / 2, x[2]};
}
[[gnu::always_inline]] inline Line<2> to_results(Line<4> x) { return {x[0] + x[1] + x[2], x[1] - x[2] - x[3]}; }
[[gnu::always_inline]] inline Line<4> of_results(Line<2> x) { return {x[0], x[0] + x[1], x[0] - x[1], -x[1]}; }
[[gnu::always_inline]] inline Line<3> to_taps(Line<4> x) {
  return {x[0] + ((x[1] + x[2]) / 2), (x[1] - x[2]) / 2, ((x[1] + x[2]) / 2) + x[3]};
}

/// A square whose entries are vectors of channels.
using Sources = std::array<const float*, kPoints>;
using Targets = std::array<float*, kPoints>;

template <int From, int To, Line<To> (*Transform)(Line<From>)>
[[gnu::always_inline]] inline void transform_as(const Sources& from, const Targets& to, std::int64_t count) {
  HEDDLE_INDEPENDENT_ITERATIONS
  for (std::int64_t i = 0; i < count; ++i) {
    std::array<Line<From>, To> columns;  // NOLINT(*-member-init)
#pragma GCC unroll 4
    for (int y = 0; y < From; ++y) {
      Line<From> row;  // NOLINT(*-member-init)
#pragma GCC unroll 4
      for (int x = 0; x < From; ++x) row[x] = from[(y * From) + x][i];
      const Line<To> turned = Transform(row);
#pragma GCC unroll 4
      for (int x = 0; x < To; ++x) columns[x][y] = turned[x];
    }
#pragma GCC unroll 4
    for (int x = 0; x < To; ++x) {
      const Line<To> turned = Transform(columns[x]);
#pragma GCC unroll 4
      for (int y = 0; y < To; ++y) to[(y * To) + x][i] = turned[y];
    }
  }
}

enum class Way : std::uint8_t { kOfPixels, kOfTaps, kToResults, kOfResults, kToTaps };

HEDDLE_VECTORISED void transform(Way way, Sources from, Targets to, std::int64_t count) {
  if (way == Way::kOfPixels) transform_as<4, 4, of_pixels>(from, to, count);
  if (way == Way::kOfTaps) transform_as<3, 4, of_taps>(from, to, count);
  if (way == Way::kToResults) transform_as<4, 2, to_results>(from, to, count);
  if (way == Way::kOfResults) transform_as<2, 4, of_results>(from, to, count);
  if (way == Way::kToTaps) transform_as<4, 3, to_taps>(from, to, count);
}

/// A matrix for each of the 16 points. They are a line apart, so that they fall into different sets of the cache.
class Planes {
 public:
  Planes(std::int64_t rows, std::int64_t width)
      : width_(width), stride_((divide_up(rows * width, 16) | 1) * 16), memory_(kPoints * stride_) {}

  void clear() const { std::fill_n(memory_.data(), kPoints * stride_, 0.0F); }
  [[nodiscard]] float* at(int point, std::int64_t row = 0) const {
    return memory_.data() + (point * stride_) + (row * width_);
  }
  template <class Square>
  [[nodiscard]] Square row(std::int64_t index) const {
    Square square;
    for (int point = 0; point < kPoints; ++point) square[point] = at(point, index);
    return square;
  }

 private:
  std::int64_t width_;
  std::int64_t stride_;
  Scratch<float> memory_;
};

/// Maps with their channels innermost, and the squares of them that belong to the tiles of a result.
template <class Pointer>
struct Maps {
  Pointer data;
  ConvolutionShape::Pair sizes;
  std::int64_t channels;
  ConvolutionShape::Pair padding = {0, 0};

  /// Its pixels outside the maps are `outside`.
  template <int Side>
  [[nodiscard]] std::array<Pointer, kPoints> square(ConvolutionShape::Pair tiles, std::int64_t tile,
                                                    std::int64_t channel, Pointer outside) const {
    const std::int64_t sample = tile / (tiles[0] * tiles[1]);
    const std::int64_t top = (2 * (tile / tiles[1] % tiles[0])) - padding[0];
    const std::int64_t left = (2 * (tile % tiles[1])) - padding[1];
    std::array<Pointer, kPoints> pixels = {};
    for (int i = 0; i < Side * Side; ++i) {
      const std::int64_t y = top + (i / Side);
      const std::int64_t x = left + (i % Side);
      const bool is_inside = y >= 0 && y < sizes[0] && x >= 0 && x < sizes[1];
      pixels[i] = is_inside ? data + (((((sample * sizes[0]) + y) * sizes[1]) + x) * channels) + channel : outside;
    }
    return pixels;
  }
};

ConvolutionShape::Pair tiles_of(ConvolutionShape::Pair sizes) {
  return {divide_up(sizes[0], 2), divide_up(sizes[1], 2)};
}

/// `taps` has a row for each channel of the source, and a column for each of the result. Its entries are the first of
/// nine, in reverse order if it `flips`.
void convolve(std::int64_t samples, const Maps<const float*>& source, FloatMatrix taps, bool flips, const float* bias,
              const Maps<float*>& result) {
  const std::int64_t depth = source.channels;
  const std::int64_t panels = divide_up(result.channels, kColumns);
  const Planes weights(panels * depth, kColumns);
  in_parallel(panels * depth, 16, [&](std::int64_t first, std::int64_t end) {
    alignas(64) std::array<float, 9 * kColumns> by_tap;  // NOLINT(*-member-init)
    Sources square = {};
    for (int tap = 0; tap < 9; ++tap) square[flips ? 8 - tap : tap] = by_tap.data() + (tap * kColumns);
    for (std::int64_t row = first; row < end; ++row) {
      const std::int64_t columns = std::min(kColumns, result.channels - (row / depth * kColumns));
      pack_right({taps.from(row % depth, row / depth * kColumns).data, 1, taps.column_stride}, 9, columns,
                 by_tap.data());
      transform(Way::kOfTaps, square, weights.row<Targets>(row), divide_up(columns, 16) * 16);
    }
  });

  const ConvolutionShape::Pair tiles = tiles_of(result.sizes);
  const std::vector<float> zeros(depth);
  const std::int64_t all = samples * tiles[0] * tiles[1];
  in_pieces(all, threads_for(all, kTilesAtOnce), 2 * kTilesAtOnce, [&](std::int64_t first, std::int64_t end) {
    const Planes pixels(kTilesAtOnce, depth);
    const Planes products(kTilesAtOnce, kColumns);
    std::array<float, kColumns> unwanted;  // NOLINT(*-member-init)
    for (std::int64_t start = first; start < end; start += kTilesAtOnce) {
      const std::int64_t count = std::min(kTilesAtOnce, end - start);
      for (std::int64_t i = 0; i < count; ++i)
        transform(Way::kOfPixels, source.square<4>(tiles, start + i, 0, zeros.data()), pixels.row<Targets>(i), depth);
      for (std::int64_t channel = 0; channel < result.channels; channel += kColumns) {
        const std::int64_t columns = std::min(kColumns, result.channels - channel);
        for (int point = 0; point < kPoints; ++point) {
          const ProductBlock::Term term{pixels.at(point), weights.at(point, channel / kColumns * depth), depth};
          // This point counts once in each of the four results.
          const FloatMatrix addend{point == 5 ? bias : nullptr, 0, 1};
          multiply_block({{&term, 1}, depth, 1, addend.from(0, channel), products.at(point), kColumns, count, columns});
        }
        for (std::int64_t i = 0; i < count; ++i)
          transform(Way::kToResults, products.row<Sources>(i),
                    result.square<2>(tiles, start + i, channel, unwanted.data()), columns);
      }
    }
  });
}

/// Adds what some tiles give to the transformed weights' gradient, which is laid out as `convolve` has the weights.
void add_tiles(const Maps<const float*>& input, const Maps<const float*>& of_output, std::int64_t first,
               std::int64_t end, const Planes& sums) {
  const ConvolutionShape::Pair tiles = tiles_of(of_output.sizes);
  const std::vector<float> zeros(std::max(input.channels, kColumns));
  const Planes pixels(kTilesAtOnce, input.channels);
  const Planes slopes(kTilesAtOnce, kColumns);
  slopes.clear();
  for (std::int64_t start = first; start < end; start += kTilesAtOnce) {
    const std::int64_t count = std::min(kTilesAtOnce, end - start);
    for (std::int64_t i = 0; i < count; ++i)
      transform(Way::kOfPixels, input.square<4>(tiles, start + i, 0, zeros.data()), pixels.row<Targets>(i),
                input.channels);
    for (std::int64_t filter = 0; filter < of_output.channels; filter += kColumns) {
      const std::int64_t columns = std::min(kColumns, of_output.channels - filter);
      for (std::int64_t i = 0; i < count; ++i)
        transform(Way::kOfResults, of_output.square<2>(tiles, start + i, filter, zeros.data()), slopes.row<Targets>(i),
                  columns);
      for (int point = 0; point < kPoints; ++point) {
        const ProductBlock::Term term{pixels.at(point), slopes.at(point), count};
        float* sum = sums.at(point, filter / kColumns * input.channels);
        multiply_block({{&term, 1}, 1, input.channels, {sum, kColumns, 1}, sum, kColumns, input.channels, columns});
      }
    }
  }
}

}  // namespace
}  // namespace winograd

bool WinogradConvolution::pays(const ConvolutionShape& shape, std::int64_t filters) {
  using Pair = ConvolutionShape::Pair;
  if (shape.kernel != Pair{3, 3} || shape.stride != Pair{1, 1} || shape.dilation != Pair{1, 1}) return false;
  const Pair tiles = winograd::tiles_of(shape.output);
  // The direct kernel leaves out the taps that meet padding.
  const auto links = [&](int axis) { return (3 * shape.output[axis]) - (2 * shape.padding[axis]); };
  constexpr std::int64_t kLeastChannels = 32;
  constexpr std::int64_t kMostWeights = 256 * 256;  // for each point
  constexpr std::int64_t kLeastTiles = 256;
  return std::min(shape.channels, filters) >= kLeastChannels && shape.channels * filters <= kMostWeights &&
         shape.samples * tiles[0] * tiles[1] >= kLeastTiles &&
         4 * winograd::kPoints * tiles[0] * tiles[1] <= 3 * links(0) * links(1);
}

void WinogradConvolution::forward(const float* input, const float* weight, const float* bias, float* output) const {
  winograd::convolve(shape_.samples, {input, shape_.input, shape_.channels, shape_.padding},
                     {weight, 9, 9 * shape_.channels},
                     /*flips=*/false, bias, {output, shape_.output, filters_});
}

void WinogradConvolution::backward_to_input(const float* of_output, const float* weight, float* of_input) const {
  winograd::convolve(
      shape_.samples, {of_output, shape_.output, filters_, {2 - shape_.padding[0], 2 - shape_.padding[1]}},
      {weight, 9 * shape_.channels, 9}, /*flips=*/true, nullptr, {of_input, shape_.input, shape_.channels});
}

void WinogradConvolution::backward_to_weight(const float* of_output, const float* input, float* of_weight) const {
  using winograd::kColumns;
  const std::int64_t channels = shape_.channels;
  const std::int64_t rows = divide_up(filters_, kColumns) * channels;
  const ConvolutionShape::Pair tiles = winograd::tiles_of(shape_.output);
  const std::int64_t count = shape_.samples * tiles[0] * tiles[1];
  const std::int64_t parts = threads_for(count, 2 * winograd::kTilesAtOnce);
  std::vector<winograd::Planes> sums;
  sums.reserve(parts);
  for (std::int64_t part = 0; part < parts; ++part) sums.emplace_back(rows, kColumns);
  in_parallel(parts, 1, [&](std::int64_t first, std::int64_t end) {
    for (std::int64_t part = first; part < end; ++part) {
      sums[part].clear();
      winograd::add_tiles({input, shape_.input, channels, shape_.padding}, {of_output, shape_.output, filters_},
                          count * part / parts, count * (part + 1) / parts, sums[part]);
    }
  });
  in_parallel(rows, 16, [&](std::int64_t first, std::int64_t end) {
    for (std::int64_t part = 1; part < parts; ++part) {
      for (int point = 0; point < winograd::kPoints; ++point)
        add_floats(sums[part].at(point, first), (end - first) * kColumns, sums[0].at(point, first));
    }
    std::array<float, 9 * kColumns> by_tap;  // NOLINT(*-member-init)
    winograd::Targets square = {};
    for (int tap = 0; tap < 9; ++tap) square[tap] = by_tap.data() + (tap * kColumns);
    for (std::int64_t row = first; row < end; ++row) {
      const std::int64_t filter = row / channels * kColumns;
      const std::int64_t columns = std::min(kColumns, filters_ - filter);
      winograd::transform(winograd::Way::kToTaps, sums[0].row<winograd::Sources>(row), square, columns);
      transpose(by_tap.data(), kColumns, of_weight + (((filter * channels) + (row % channels)) * 9), 9 * channels, 9,
                columns, sizeof(float));
    }
  });
}

}  // namespace heddle
