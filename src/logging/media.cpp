#include "logging/media.h"

#include <ATen/ops/zeros.h>
#include <heddle/error.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <span>

#include "base/describe.h"
#include "base/text.h"
#include "compat/png.h"

namespace heddle {
namespace {

// A resumed run reads event records of up to 64 MiB. TensorBoard's text may take several bytes for one of the
// program's.
constexpr std::int64_t kMostImageBytes = std::int64_t{48} << 20;
constexpr std::size_t kMostTextBytes = std::size_t{8} << 20;

/// A batch of images in rows, as near to a square as it goes, with a black line between neighbours.
struct ImageGrid {
  static constexpr std::int64_t kGap = 2;

  explicit ImageGrid(const at::Tensor& image)
      : count(image.dim() == 4 ? image.size(0) : 1),
        channels(image.dim() > 2 ? image.size(-3) : 1),
        columns(static_cast<std::int64_t>(std::ceil(std::sqrt(count)))),
        height((((count + columns - 1) / columns) * (image.size(-2) + kGap)) - kGap),
        width((columns * (image.size(-1) + kGap)) - kGap) {}

  std::int64_t count;
  std::int64_t channels;
  std::int64_t columns;
  std::int64_t height;
  std::int64_t width;
};

bool is_dense_and_real(const at::Tensor& tensor) {
  return tensor.defined() && tensor.layout() == at::kStrided && !tensor.is_nested() && !tensor.is_quantized() &&
         !tensor.is_complex() && tensor.numel() > 0;
}

std::string describe_logged(const at::Tensor& tensor) {
  if (!tensor.defined()) return "undefined";
  return tensor.layout() == at::kStrided && !tensor.is_nested() ? describe(tensor) : "not dense";
}

/// A piece at a time, because a copy of a large tensor in doubles would be several times its size.
template <class Visit>
void for_each_finite(const at::Tensor& flat, const Visit& visit) {
  constexpr std::int64_t kPieceElements = std::int64_t{1} << 16;
  for (std::int64_t start = 0; start < flat.numel(); start += kPieceElements) {
    const at::Tensor piece = flat.slice(0, start, start + kPieceElements).to(at::kDouble).resolve_neg().contiguous();
    for (const double value : std::span(piece.const_data_ptr<double>(), piece.numel())) {
      if (std::isfinite(value)) visit(value);
    }
  }
}

}  // namespace

void require_image(const std::string& name, const at::Tensor& image) {
  const auto refuse = [&](const char* rule) {
    throw UsageError(concat("[log_image] \"", name, "\" is ", describe_logged(image), ". ", rule));
  };
  if (!is_dense_and_real(image) || image.dim() < 2 || image.dim() > 4)
    refuse("An image is [H, W] or [C, H, W], and a batch is [N, C, H, W], of real numbers and not empty.");
  const ImageGrid grid(image);
  if (grid.channels != 1 && grid.channels != 3 && grid.channels != 4)
    refuse("An image has 1, 3 or 4 channels, before its height and width. Use permute, or unsqueeze(1) for a batch.");
  if (!image.is_floating_point() && image.scalar_type() != at::kByte && image.scalar_type() != at::kBool)
    refuse("An image has bytes, bools, or floats from 0 to 1. Convert it, as in image.to(torch::kByte).");
  if (std::max(grid.height, grid.width) > kLongestPngSide || grid.height * grid.width * grid.channels > kMostImageBytes)
    refuse("An image or a grid may have 65,535 pixels a side, and 48 MiB. Log fewer or smaller images.");
}

void require_histogram_values(const std::string& name, const at::Tensor& values) {
  if (is_dense_and_real(values)) return;
  throw UsageError(concat("[log_histogram] \"", name, "\" is ", describe_logged(values),
                          ". A histogram needs a dense tensor with at least one real number."));
}

void require_short_text(const std::string& name, const std::string& text) {
  if (text.size() <= kMostTextBytes) return;
  throw UsageError(concat("[log_text] \"", name, "\" has ", text.size(), " bytes. A text may have 8 MiB."));
}

ConvertedMedia image_of(const at::Tensor& image) {
  const ImageGrid grid(image);
  const std::int64_t height = image.size(-2);
  const std::int64_t width = image.size(-1);
  at::Tensor batch = image.detach().cpu().reshape({grid.count, grid.channels, height, width});
  std::string loss;
  if (batch.scalar_type() != at::kByte) {
    const at::Tensor levels = (batch.to(at::kFloat) * 255).round();
    batch = levels.nan_to_num(0).clamp(0, 255);
    if (!batch.equal(levels))
      loss = "has values that are not from 0 to 1, which are clamped. Scale it first, as in (image + 1) / 2.";
  }
  at::Tensor pixels = at::zeros({grid.height, grid.width, grid.channels}, at::kByte);
  for (std::int64_t i = 0; i < grid.count; ++i) {
    pixels.narrow(0, i / grid.columns * (height + ImageGrid::kGap), height)
        .narrow(1, i % grid.columns * (width + ImageGrid::kGap), width)
        .copy_(batch[i].permute({1, 2, 0}));
  }
  return {{Media::Image{std::move(pixels)}}, std::move(loss)};
}

ConvertedMedia histogram_of(const at::Tensor& values) {
  constexpr std::size_t kBins = 64;
  const at::Tensor flat = values.detach().cpu().reshape(-1);
  Media::Histogram histogram{.min = std::numeric_limits<double>::max(), .max = std::numeric_limits<double>::lowest()};
  std::int64_t finite = 0;
  for_each_finite(flat, [&](double value) {
    histogram.min = std::min(histogram.min, value);
    histogram.max = std::max(histogram.max, value);
    histogram.sum += value;
    histogram.sum_of_squares += value * value;
    ++finite;
  });
  if (finite == 0) histogram.min = histogram.max = 0;
  // In halves, so that the range of any two doubles is finite.
  const double half_range = (histogram.max / 2) - (histogram.min / 2);
  histogram.counts.resize(half_range > 0 ? kBins : 1);
  for_each_finite(flat, [&](double value) {
    const double position = half_range > 0 ? ((value / 2) - (histogram.min / 2)) / half_range : 0;
    ++histogram.counts[std::min(static_cast<std::size_t>(position * kBins), kBins - 1)];
  });
  std::string loss;
  if (finite < flat.numel())
    loss =
        concat("leaves out ", flat.numel() - finite, " of its ", flat.numel(), " values, which are infinite or NaN.");
  return {{std::move(histogram)}, std::move(loss)};
}

const char* kind_of(const Media& media) { return std::array{"image", "histogram", "text"}.at(media.value.index()); }

std::size_t size_in_bytes(const Media& media) {
  if (const auto* image = std::get_if<Media::Image>(&media.value)) return image->pixels.nbytes();
  if (const auto* text = std::get_if<std::string>(&media.value)) return text->size();
  return std::get<Media::Histogram>(media.value).counts.size() * sizeof(std::int64_t);
}

}  // namespace heddle
