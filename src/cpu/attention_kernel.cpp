// Scores are kept as [keys, queries], so that a softmax adds whole vectors and never across one.

#include "cpu/attention_kernel.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "compat/parallel.h"
#include "cpu/float_math.h"
#include "cpu/matrix_product.h"
#include "cpu/scratch.h"
#include "cpu/vectorised.h"

namespace heddle {
namespace {

constexpr std::int64_t kBlockQueries = 64;
constexpr std::int64_t kLeastAttendedPerThread = 1 << 17;  // multiply-adds of one product

using PerQuery = std::array<float, kBlockQueries>;

float* writable(FloatMatrix matrix) { return const_cast<float*>(matrix.data); }

/// Some queries of one head, and the keys that any of them sees.
struct QueryBlock {
  const Attention& shape;
  const Attention::Arrays& arrays;
  std::int64_t sample;
  std::int64_t head;
  std::int64_t first;
  std::int64_t queries = std::min(kBlockQueries, shape.queries - first);
  std::int64_t keys = shape.is_causal ? std::min(shape.keys, first + queries) : shape.keys;

  [[nodiscard]] FloatMatrix by_query(Attention::Array array) const {
    return arrays[array].at(sample, head).from(first, 0);
  }
  [[nodiscard]] FloatMatrix by_key(Attention::Array array) const {
    return arrays[array].at(sample, head / (shape.heads / shape.key_heads));
  }

  /// The dot product of each key's row with each query's.
  void compare(Attention::Array of_keys, Attention::Array of_queries, float* to) const {
    multiply_on_this_thread(
        {by_key(of_keys), by_query(of_queries).transposed(), {}, to, kBlockQueries, keys, queries, shape.features});
  }
  /// For each query, the weighted sum of the keys' rows.
  void sum_keys(const float* weights, Attention::Array of_keys, Attention::Array to) const {
    const FloatMatrix result = by_query(to);
    multiply_on_this_thread({{weights, 1, kBlockQueries},
                             by_key(of_keys),
                             {},
                             writable(result),
                             result.row_stride,
                             queries,
                             shape.features,
                             keys});
  }
  /// Adds to each key the weighted sum of the queries' rows.
  void add_queries(const float* weights, Attention::Array of_queries, Attention::Array to) const {
    const FloatMatrix result = by_key(to);
    multiply_on_this_thread({{weights, kBlockQueries, 1},
                             by_query(of_queries),
                             result,
                             writable(result),
                             result.row_stride,
                             keys,
                             shape.features,
                             queries});
  }

  /// Scales and masks them.
  [[gnu::always_inline]] void finish_scores(float* __restrict scores) const {
    const float scale = shape.scale;
    for (std::int64_t key = 0; key < keys; ++key) {
      float* row = scores + (key * kBlockQueries);
      const auto hidden = static_cast<std::int32_t>(shape.is_causal ? key - first : 0);
      for (std::int32_t i = 0, end = static_cast<std::int32_t>(queries); i < end; ++i)
        row[i] = i < hidden ? -float_math::kInfinity : row[i] * scale;
    }
    const FloatMatrix mask = by_query(Attention::kMask);
    // The mask is the other way round, so it is read a cache line of keys at a time.
    for (std::int64_t start = 0; start < keys && mask.data != nullptr; start += kLineFloats) {
      for (std::int64_t i = 0; i < queries; ++i) {
        for (std::int64_t key = start; key < std::min(start + kLineFloats, keys); ++key)
          scores[(key * kBlockQueries) + i] += mask.data[(i * mask.row_stride) + (key * mask.column_stride)];
      }
    }
  }

  /// The dot product of a query's output and that output's gradient.
  [[nodiscard, gnu::always_inline]] float mean_slope(std::int64_t query) const {
    const FloatMatrix output = by_query(Attention::kOutput).from(query, 0);
    const FloatMatrix gradient = by_query(Attention::kOfOutput).from(query, 0);
    const bool is_adjacent = output.column_stride == 1 && gradient.column_stride == 1;
    std::array<float, kLineFloats> sums = {};
    std::int64_t i = 0;
    for (; is_adjacent && i + kLineFloats <= shape.features; i += kLineFloats) {
#pragma GCC unroll 1
      for (std::int64_t lane = 0; lane < kLineFloats; ++lane)
        sums[lane] += output.data[i + lane] * gradient.data[i + lane];
    }
    float sum = std::accumulate(sums.begin(), sums.end(), 0.0F);
    for (; i < shape.features; ++i)
      sum += output.data[i * output.column_stride] * gradient.data[i * gradient.column_stride];
    return sum;
  }
};

/// Below 1e-30 it gives 0, as products with such a weight would be subnormal, and those are slow.
[[gnu::always_inline]] inline float weight_of(float score) {
  return float_math::exp(score < -69 ? -float_math::kInfinity : score);
}

/// Turns dot products into weights. A query that may see nothing gets zeros, as in LibTorch.
HEDDLE_VECTORISED void softmax_of_keys(const QueryBlock block, float* __restrict scores) {
  PerQuery largest;  // NOLINT(*-member-init)
  largest.fill(-float_math::kInfinity);
  PerQuery sums = {};
  float* const end = scores + (block.keys * kBlockQueries);
  block.finish_scores(scores);
  for (const float* row = scores; row != end; row += kBlockQueries) {
    for (std::int64_t i = 0; i < block.queries; ++i) largest[i] = row[i] > largest[i] ? row[i] : largest[i];
  }
  for (float& each : largest) each = each == -float_math::kInfinity ? 0 : each;
  for (float* row = scores; row != end; row += kBlockQueries) {
    for (std::int64_t i = 0; i < block.queries; ++i) sums[i] += row[i] = weight_of(row[i] - largest[i]);
  }
  for (std::int64_t i = 0; i < kBlockQueries; ++i) {
    const float sum = sums[i] == 0 ? 1 : sums[i];
    largest[i] += float_math::log(sum);
    sums[i] = 1 / sum;
  }
  for (float* row = scores; row != end; row += kBlockQueries) {
    for (std::int64_t i = 0; i < block.queries; ++i) row[i] *= sums[i];
  }
  const FloatMatrix log_sums = block.by_query(Attention::kLogSums);
  for (std::int64_t i = 0; i < block.queries; ++i) *writable(log_sums.from(i, 0)) = largest[i];
}

/// Turns dot products into weights again, and the weights' gradients into those of the dot products.
HEDDLE_VECTORISED void softmax_of_keys_backward(const QueryBlock block, float* __restrict scores,
                                                float* __restrict slopes) {
  PerQuery log_sums = {};
  PerQuery means = {};
  const FloatMatrix saved = block.by_query(Attention::kLogSums);
  for (std::int64_t i = 0; i < block.queries; ++i) {
    log_sums[i] = *saved.from(i, 0).data;
    means[i] = block.mean_slope(i);
  }
  block.finish_scores(scores);
  const float scale = block.shape.scale;
  for (std::int64_t row = 0; row < block.keys * kBlockQueries; row += kBlockQueries) {
    for (std::int64_t i = 0; i < block.queries; ++i) {
      scores[row + i] = weight_of(scores[row + i] - log_sums[i]);
      slopes[row + i] = (slopes[row + i] - means[i]) * scores[row + i] * scale;
    }
  }
}

std::int64_t threads_to_attend(const Attention& shape) {
  return threads_for(shape.samples * shape.heads * shape.queries * shape.keys * shape.features,
                     kLeastAttendedPerThread);
}

}  // namespace

std::optional<Attention> Attention::of(c10::IntArrayRef query, c10::IntArrayRef key, c10::IntArrayRef value,
                                       bool is_causal, std::optional<double> scale) {
  // With more keys the scores outgrow the cache, and with fewer queries most lanes of a vector are idle.
  constexpr std::int64_t kMostKeys = 1024;
  constexpr std::int64_t kLeastQueries = 8;
  if (query.size() != 4 || key.size() != 4 || key != value || std::ranges::min(query) == 0 ||
      std::ranges::min(key) == 0 || query[0] != key[0] || query[1] % key[1] != 0 || query[3] != key[3] ||
      query[2] < kLeastQueries || key[2] > kMostKeys) {
    return std::nullopt;
  }
  return Attention{query[0], query[1], key[1],    query[2],
                   key[2],   query[3], is_causal, static_cast<float>(scale.value_or(1 / std::sqrt(query[3])))};
}

void Attention::forward(const Arrays& arrays) const {
  const std::int64_t blocks = divide_up(queries, kBlockQueries);
  const std::int64_t tasks = samples * heads * blocks;
  const std::int64_t threads = threads_to_attend(*this);
  in_pieces(tasks, threads, divide_up(tasks, 16 * threads), [&](std::int64_t first, std::int64_t end) {
    const Scratch<float> scores(keys * kBlockQueries);
    for (std::int64_t task = first; task < end; ++task) {
      const QueryBlock block{*this, arrays, task / blocks / heads, task / blocks % heads,
                             task % blocks * kBlockQueries};
      block.compare(kKey, kQuery, scores.data());
      softmax_of_keys(block, scores.data());
      block.sum_keys(scores.data(), kValue, kOutput);
    }
  });
}

void Attention::backward(const Arrays& arrays) const {
  const std::int64_t group = heads / key_heads;
  const std::int64_t tasks = samples * key_heads;
  const std::int64_t threads = threads_to_attend(*this);
  in_pieces(tasks, threads, divide_up(tasks, 16 * threads), [&](std::int64_t first, std::int64_t end) {
    const Scratch<float> weights(2 * keys * kBlockQueries);
    float* const slopes = weights.data() + (keys * kBlockQueries);
    for (std::int64_t task = first; task < end; ++task) {
      const std::int64_t sample = task / key_heads;
      const std::int64_t key_head = task % key_heads;
      for (const Array sum : {kOfKey, kOfValue}) {
        for (std::int64_t key = 0; key < keys; ++key)
          std::fill_n(writable(arrays[sum].at(sample, key_head).from(key, 0)), features, 0.0F);
      }
      for (std::int64_t head = key_head * group; head < (key_head + 1) * group; ++head) {
        for (std::int64_t query = 0; query < queries; query += kBlockQueries) {
          const QueryBlock block{*this, arrays, sample, head, query};
          block.compare(kKey, kQuery, weights.data());
          block.compare(kValue, kOfOutput, slopes);
          softmax_of_keys_backward(block, weights.data(), slopes);
          block.add_queries(weights.data(), kOfOutput, kOfValue);
          block.add_queries(slopes, kQuery, kOfKey);
          block.sum_keys(slopes, kKey, kOfQuery);
        }
      }
    }
  });
}

}  // namespace heddle
