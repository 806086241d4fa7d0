#include "data/schedule.h"

#include <algorithm>
#include <numeric>

#include "base/hash.h"

namespace heddle {

std::vector<std::size_t> shuffled_order(std::size_t size, std::uint64_t seed, std::uint64_t epoch) {
  std::vector<std::size_t> order(size);
  std::iota(order.begin(), order.end(), 0);
  const std::uint64_t stream = mix(seed, epoch);
  // Not std::shuffle, whose result differs between standard libraries.
  for (std::size_t count = size; count > 1; --count) std::swap(order[count - 1], order[mix(stream, count) % count]);
  return order;
}

Schedule::Schedule(Shape shape) : shape_(shape) {
  const std::size_t per_step = shape.ranks * shape.batch_size;
  const std::size_t left = shape.samples - std::min(shape.samples, shape.start);
  end_ = shape.start + (shape.drop_last ? left / per_step * per_step : left);
  steps_ = (end_ - shape.start + per_step - 1) / per_step;
  last_start_ = shape.start + (steps_ > 0 ? (steps_ - 1) * per_step : 0);
  const std::size_t rest = end_ - last_start_;
  // BatchNorm cannot train on one sample. With batches of two, moving samples would only move that fault.
  const std::size_t least_each = shape.ranks > 1 && shape.batch_size > 2 ? 2 : 1;
  if (rest == 0 || rest >= least_each * shape.ranks) return;
  if (steps_ > 1 && shape.batch_size > 1) {
    last_start_ = end_ - ((per_step + rest) / 2);
  } else if (shape.pad && rest < shape.ranks) {
    end_ = last_start_ + shape.ranks;
  }
}

std::size_t Schedule::batches_of(std::size_t rank) const {
  return steps_ > 0 && rank >= end_ - last_start_ ? steps_ - 1 : steps_;
}

std::size_t Schedule::start_of(std::size_t step) const {
  if (step >= steps_) return end_;
  return step + 1 == steps_ ? last_start_ : shape_.start + (step * shape_.ranks * shape_.batch_size);
}

std::vector<std::size_t> Schedule::batch(std::span<const std::size_t> order, std::size_t step, std::size_t rank) const {
  const std::size_t count = start_of(step + 1) - start_of(step);
  const std::size_t each = count / shape_.ranks;
  const std::size_t with_one_more = count % shape_.ranks;
  const std::size_t first = start_of(step) + (rank * each) + std::min(rank, with_one_more);
  std::vector<std::size_t> samples(rank < with_one_more ? each + 1 : each);
  for (std::size_t i = 0; i < samples.size(); ++i) {
    const std::size_t position = (first + i) % shape_.samples;
    samples[i] = order.empty() ? position : order[position];
  }
  return samples;
}

}  // namespace heddle
